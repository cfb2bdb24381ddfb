//! Files as people save them give the result of a clean one, or say what is wrong and where.

use evenkeel_compare::{ErrorKind, Settings, Side, Variables};
use serde_json::json;

use crate::fixture::{Folder, assert_names, compare, gzip, preview, refusal, side, workbook, zip};

const CLEAN: &str =
    "id,name,amount,day\n1,Zoë,1234.5,2026-03-25\n2,\"Lee, \"\"B\"\"\",-7.25,2026-12-31\n3,,0,\n";
const TYPED: &str =
    "key = 'id'\nfields = { id = 'integer', name = 'text', amount = 'decimal', day = 'date' }";
const LINES: &str = r#"{"id":1,"name":"Zo\u00eb","amount":1234.50,"day":"2026-03-25"}

{"day":"2026-12-31","id":"2","name":"Lee, \"B\"","amount":-725e-2}
{"id":3,"name":null,"amount":0}"#;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[tokio::test]
async fn every_form_of_a_file_equals_the_clean_one() {
    let separated = |by: &str| CLEAN.replace(',', by).replace(&format!("Lee{by}"), "Lee,");
    let sheet =
        "Payments\n\nid|name|amount|day\n=1|Zoë|=1234.5|@46106\n=2|Lee, \"B\"|=-7.25|31.12.2026\n=3||=0";
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("bom.csv", format!("\u{feff}{CLEAN}").into()),
        ("little.csv", utf16(CLEAN, u16::to_le_bytes)),
        ("big.txt", utf16(&separated("\t").replace('\n', "\r\n"), u16::to_be_bytes)),
        ("cr.csv", CLEAN.replace('\n', "\r").into()),
        ("unended.CSV", CLEAN.trim_end().into()),
        ("bars.csv", separated("|").into()),
        ("padded.csv", separated(" , ").into()),
        ("trailing.csv", format!("{}\n,,,,\n  \n", CLEAN.replace('\n', ",\n")).into()),
        ("titles.csv", format!("Payments, March\nid,4711\n\n{CLEAN}").into()),
        ("groups.csv", format!("Who,,What,When\n{CLEAN}").into()),
        ("capitals.csv", CLEAN.replace("id,name,amount,day", " ID,Name ,AMOUNT,Day").into()),
        ("macos.csv", CLEAN.replace('ë', "e\u{308}").into()),
        (
            "german.csv",
            format!("sep=;\n{}", separated(";").replace("1234.5", "1.234,50").replace("-7.25", "7,25-"))
                .into(),
        ),
        (
            "american.csv",
            CLEAN
                .replace("1234.5", "\"1,234.50\"")
                .replace("2026-03-25", "3/25/2026")
                .replace("-7.25", "(7.25)")
                .into(),
        ),
        ("a.csv.gz", [gzip(&CLEAN[..30]), gzip(&CLEAN[30..])].concat()),
        ("a.zip", zip(&[("__MACOSX/._a.csv", b"\0"), ("in/a.csv.gz", &gzip(CLEAN))])),
        ("a.jsonl", LINES.into()),
        ("a.jsonl.gz", gzip(LINES.replace('\n', "\r\n"))),
        ("a.xlsx", workbook(&[("Blank", ""), ("Read me", "Amounts are in euros"), ("March", sheet)])),
        ("book.zip", zip(&[("a.xlsx", &workbook(&[("March", sheet)]))])),
    ];
    let folder = Folder::new();
    let clean = folder.file("clean.csv", CLEAN, "");
    for (name, content) in forms {
        let form = folder.file(name, content, "");
        let outcome = compare(&clean, &form, TYPED).await;
        assert_eq!((outcome.brief(), outcome.summary.counts.matched), (vec![], 3), "{name}");
        assert_eq!(preview(&form).unwrap().len(), 3, "{name}");
    }
}

#[tokio::test]
async fn an_ambiguous_form_names_its_place_and_the_setting_that_settles_it() {
    let latin = encoding_rs::WINDOWS_1252.encode(CLEAN).0.into_owned();
    let forms: [(Vec<u8>, &str, &str); 6] = [
        (CLEAN.replace("2026-03-25", "03/04/2026").into(), "line 2: column \"day\"", "date_order = 'dmy'"),
        (CLEAN.replace("-7.25", "\"1,234\"").into(), "line 3: column \"amount\"", "decimal_mark = '.'"),
        (
            b"id,name,amount,day\n1,,1.234,\n2,,\"7,25\",\n".into(),
            "line 2: column \"amount\"",
            "decimal_mark = ','",
        ),
        (b"id;name;amount;day\n1;;5;\n2;;1.234;\n".into(), "line 3: column \"amount\"", "decimal_mark = '.'"),
        (CLEAN.replace("2026-03-25", "46106").into(), "line 2: column \"day\"", "date_format = 'excel'"),
        (latin, "line 2: the bytes at column 5", "encoding = 'windows-1252'"),
    ];
    let folder = Folder::new();
    let clean = folder.file("clean.csv", CLEAN, "");
    for (content, place, setting) in forms {
        let error = refusal(&clean, &folder.file("saved.csv", &content, ""), TYPED).await;
        assert_names(&error, &[&format!("saved.csv, {place}")]);
        assert_eq!(error.setting(), setting.split(' ').next());
        compare(&clean, &folder.file("saved.csv", &content, setting), TYPED).await;
    }
}

#[tokio::test]
async fn a_damaged_file_fails_the_run() {
    let (packed, archive) = (gzip(CLEAN), zip(&[("a.csv", CLEAN.as_bytes())]));
    let forms: [(&str, Vec<u8>, &str); 14] = [
        ("a.csv", format!("{CLEAN}1.23457E+15,a,1,\n").into(), "lost digits in a spreadsheet"),
        ("a.csv", "".into(), "is empty"),
        ("a.csv", format!("{CLEAN}4,cut").into(), "line 5: the row has 2 cells"),
        ("a.csv", CLEAN.replace("1234.5", "1234,5").into(), "line 2: the row has 5 cells"),
        ("a.csv", format!("{CLEAN}4,a,1,\"2026\n5,b,2,\n").into(), "line 5: a quote is never closed"),
        (
            "a.csv",
            CLEAN.replace("Zoë", "\"a\r\nb\"").replace("-7.25", "n/a").into(),
            "line 4: column \"amount\"",
        ),
        ("a.csv", "id,name,amount,day,name\n".into(), "several columns called \"name\""),
        ("a.csv", "id;name,amount\n1;a,2\n".replace("id;name,amount", "id,x;id").into(), "`delimiter`"),
        ("a.csv.gz", packed[..packed.len() - 4].into(), "cut off"),
        ("a.zip", archive[..archive.len() - 30].into(), "cut off"),
        ("a.jsonl", LINES[..LINES.len() - 1].into(), "line 4: not valid JSON"),
        ("a.jsonl", "{\"id\":1,\"id\":2}".into(), "two members"),
        ("a.xlsx", workbook(&[("S", "id|name|amount|day\n=1|a|#DIV/0!")]), "line 2: column \"amount\""),
        ("a.xlsx", workbook(&[("S", "id|name|amount|day\n=4.20000026320190E+27|a")]), "15 digits"),
    ];
    let folder = Folder::new();
    let clean = folder.file("clean.csv", CLEAN, "");
    for (name, content, cause) in forms {
        assert_names(&refusal(&clean, &folder.file(name, content, ""), TYPED).await, &[name, cause]);
    }
}

#[tokio::test]
async fn no_row_is_skipped_in_silence() {
    let folder = Folder::new();
    let (clean, framed) =
        (folder.file("clean.csv", CLEAN, ""), format!("Payments\nMarch\n{CLEAN}Total,1227.25\n"));
    assert_names(
        &refusal(&clean, &folder.file("a.csv", &framed, ""), TYPED).await,
        &["line 7", "`footer_rows`"],
    );

    let outcome = compare(&clean, &folder.file("a.csv", &framed, "footer_rows = 1"), TYPED).await;
    outcome.assert_equal(3);
    let notes = outcome.summary.notes.join("\n");
    assert!(
        notes.contains("lines 1 to 2 above the header") && notes.contains("line 7 as the footer"),
        "{notes}"
    );
}

#[tokio::test]
async fn one_empty_side_reports_every_row_and_two_are_clean() {
    let folder = Folder::new();
    let clean = folder.file("clean.csv", CLEAN, "");
    for empty in [folder.file("empty.csv", "id,name,amount,day\n", ""), folder.file("empty.jsonl", "", "")] {
        let outcome = compare(&empty, &clean, "key = 'id'").await;
        assert_eq!(outcome.brief(), ["only_right 1", "only_right 2", "only_right 3"]);
        assert_eq!(outcome.differences[0]["right"]["name"], "Zoë");
        compare(&empty, &empty, "key = 'id'").await.assert_equal(0);
    }
}

#[tokio::test]
async fn several_files_are_one_side_and_a_difference_names_its_own() {
    let folder = Folder::new();
    let ours = folder.file("ours.csv", "id,v,ours\n1,a,x\n2,b,x\n3,c,x\n", "");
    folder.file("20260304-0.jsonl", "", "");
    folder.file("20260304-1.csv", "id,v\n1,a\n", "");
    folder.file(
        "20260304-2.zip",
        zip(&[("x.csv", b"V;ID\nb;2\n"), ("y.jsonl", b"\n{\"id\":3,\"v\":\"?\"}")]),
        "",
    );
    let settings = Settings { file: vec![folder.path("{date:%Y%m%d}-*")], ..Settings::default() };
    let day = |date| Side::new(settings.clone(), &Variables::default().with("date", date)).unwrap();

    let outcome = compare(&ours, &day("2026-03-04"), "key = 'id'").await;
    assert_eq!(outcome.brief(), ["mismatch 3 v"]);
    assert_eq!(outcome.differences[0]["right_file"], folder.path("20260304-2.zip/y.jsonl"));
    assert_eq!(outcome.differences[0]["right_line"], 2);
    assert_eq!(refusal(&ours, &day("2026-03-05"), "key = 'id'").await.kind(), ErrorKind::Missing);
}

#[tokio::test]
async fn a_workbook_of_several_sheets_needs_one_named() {
    let (folder, book) =
        (Folder::new(), workbook(&[("March", "id|at\n=1|@46106.5"), ("April", "id|at\n=2")]));
    assert_names(
        &preview(&folder.file("a.xlsx", &book, "")).unwrap_err(),
        &["\"March\", \"April\"", "`sheet`"],
    );
    assert_eq!(
        preview(&folder.file("a.xlsx", &book, "sheet = 'march'")).unwrap(),
        [json!({"id": "1", "at": "2026-03-25 12:00:00"})]
    );
}

#[tokio::test]
async fn json_members_are_reached_by_path_and_compared_in_any_order() {
    let folder = Folder::new();
    let left = folder.file(
        "a.jsonl",
        r#"{"id":1,"amount":12345678901234567890.01,"tags":{"a":1.0,"b":[1,"\u00e9"]}}"#,
        "",
    );
    let nested = r#"{"id":1,"money":{"value":"12345678901234567890.01"},"tags":{"b":[1, "é"],"a":1}}"#;
    compare(&left, &folder.file("b.jsonl", nested, "columns.amount = 'money.value'"), "key = 'id'")
        .await
        .assert_equal(1);
    let reordered = folder.file("b.jsonl", nested.replace("[1, \"é\"]", "[\"é\",1]"), "");
    assert_eq!(compare(&left, &reordered, "key = 'id'").await.brief(), ["mismatch 1 tags"]);
}

#[tokio::test]
async fn a_member_that_first_appears_late_is_not_overlooked() {
    let folder = Folder::new();
    let lines: String = (0..1_500).map(|id| format!("{{\"id\":{id}}}\n")).collect();
    let late = folder.file("a.jsonl", lines + "{\"id\":1500,\"refund\":5}", "");
    let table = folder.file(
        "b.csv",
        (0..=1_500).fold("id,refund\n".to_owned(), |rows, id| rows + &format!("{id},\n")),
        "",
    );
    assert_names(&refusal(&late, &table, "key = 'id'").await, &["\"refund\"", "name the fields"]);
    let outcome = compare(&late, &table, "key = 'id'\nfields.refund = 'decimal'").await;
    assert_eq!(
        (outcome.brief(), &outcome.differences[0]["left_line"]),
        (vec!["mismatch 1500 refund".into()], &json!(1501))
    );
}

#[tokio::test]
async fn exact_text_counts_padding() {
    let folder = Folder::new();
    let (left, right) = (folder.file("a.csv", "id,v\n1,a\n", ""), folder.file("b.csv", "id,v\n1,a \n", ""));
    compare(&left, &right, "key = 'id'").await.assert_equal(1);
    assert_eq!(compare(&left, &right, "key = 'id'\nexact_text = true").await.brief(), ["mismatch 1 v"]);
}

#[test]
fn lines_stay_right_across_the_readers_pieces() {
    let folder = Folder::new();
    let rows: String = (0..40_000).map(|id| format!("{id},\"a\r\nb\"\r\n")).collect();
    std::fs::write(folder.path("a.csv"), format!("id,v\r\n{rows}short\r\n")).unwrap();
    assert_names(
        &preview(&side(&format!("file = '{}'", folder.path("a.csv")))).unwrap_err(),
        &["line 80002:"],
    );
}

#[test]
fn a_formulas_result_is_read_as_the_spreadsheet_shows_it() {
    let book = workbook(&[("S", "id|amount\n=123456789012345|=3.3000000000000003")]);
    let rows = preview(&Folder::new().file("a.xlsx", &book, "")).unwrap();
    assert_eq!(rows, [json!({"id": "123456789012345", "amount": "3.3"})]);
}
