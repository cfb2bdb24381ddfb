//! Input past a limit is refused, and input just below it is read.

use crate::fixture::{Folder, assert_names, compare, gzip, preview, refusal, workbook, zip};

#[test]
fn a_record_may_be_large_but_not_endless() {
    let folder = Folder::new();
    let cell = |mebibytes: usize| format!("id,v\n1,\"{}\"\n", "x".repeat(mebibytes << 20));
    assert_eq!(preview(&folder.file("a.csv", cell(2), "")).unwrap()[0]["v"].as_str().unwrap().len(), 2 << 20);
    for (name, settings) in [
        ("a.csv", ""),
        ("a.jsonl", "format = 'jsonl'"),
        ("a.sta", "preset = 'mt940'"),
        ("a.xml", "preset = 'camt053'"),
    ] {
        assert_names(&preview(&folder.file(name, "x".repeat(17 << 20), settings)).unwrap_err(), &["16 MiB"]);
    }
}

#[test]
fn an_archive_is_refused_past_its_unpacked_size() {
    let (folder, rows) = (Folder::new(), format!("id\n{}", "1\n".repeat(2_000)));
    let archives = [
        ("a.gz", gzip(&rows)),
        ("a.zip", zip(&[("a.csv", rows.as_bytes())])),
        ("a.xlsx", workbook(&[("S", &rows)])),
    ];
    for (name, archive) in archives {
        assert_eq!(preview(&folder.file(name, &archive, "")).unwrap().len(), 2_000);
        assert_names(
            &preview(&folder.file(name, &archive, "max_unpacked = '2KB'")).unwrap_err(),
            &[name, "`max_unpacked`"],
        );
    }
    let onion = gzip(gzip(gzip(gzip(&rows))));
    assert_names(&preview(&folder.file("a.gz", onion, "")).unwrap_err(), &["packed more than 3 times"]);
}

#[tokio::test]
async fn nesting_and_digits_are_limited() {
    let folder = Folder::new();
    let nested = |depth| {
        folder.file("a.jsonl", format!("{{\"id\":1,\"v\":{}{}}}", "[".repeat(depth), "]".repeat(depth)), "")
    };
    compare(&nested(64), &nested(64), "key = 'id'").await.assert_equal(1);
    assert_names(&refusal(&nested(50_000), &nested(50_000), "key = 'id'").await, &["64 levels"]);
    assert_names(
        &preview(&folder.file("a.xml", "<a>".repeat(100), "preset = 'camt053'")).unwrap_err(),
        &["64 levels"],
    );

    let huge = folder.file("a.jsonl", "{\"id\":1e999999999}", "");
    assert_names(&refusal(&huge, &huge, "key = 'id'").await, &["1000 digits"]);
}

#[test]
fn an_xml_entity_is_never_expanded() {
    let document = "<!DOCTYPE d [<!ENTITY x 'many'>]><Document>&x;</Document>";
    assert_names(
        &preview(&Folder::new().file("a.xml", document, "preset = 'camt053'")).unwrap_err(),
        &["entity \"x\""],
    );
}
