//! `evenkeel diff` and `evenkeel preview`, as a user runs them.

use std::fs;

use evenkeel_tests::evenkeel;
use serde_json::{Value, json};
use sqlx::{Connection, Executor, SqliteConnection};
use tempfile::TempDir;

struct Desk(TempDir);

#[derive(Debug)]
struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Desk {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        files.iter().for_each(|(name, content)| fs::write(folder.path().join(name), content).unwrap());
        Self(folder)
    }

    /// The arguments are separated by spaces; `~` is a space within one.
    async fn run(&self, arguments: &str) -> Ran {
        let arguments = arguments.split_whitespace().map(|argument| argument.replace('~', " "));
        let output =
            evenkeel().current_dir(&self.0).env("STATE", "paid").args(arguments).output().await.unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { status: output.status.code().unwrap(), out, err }
    }
}

impl Ran {
    fn json(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[tokio::test]
async fn a_files_columns_take_the_tables_types_and_the_status_tells_the_outcome() {
    let desk = Desk::with(&[("same.csv", "id,amount\n07,10.50\n"), ("other.csv", "id,amount\n7,10.51\n")]);
    let url = format!("sqlite:{}?mode=rwc", desk.0.path().join("shop.db").display());
    let create =
        "CREATE TABLE orders (id integer, amount decimal(9, 2)); INSERT INTO orders VALUES (7, 10.5)";
    SqliteConnection::connect(&url).await.unwrap().execute(create).await.unwrap();

    let same = desk.run("diff sqlite:shop.db#orders same.csv --key id --format json").await;
    assert_eq!((same.status, same.out.as_str()), (0, ""), "{same:?}");
    let other = desk.run("--format json diff sqlite:shop.db#orders other.csv --key id").await;
    let expected = json!({
        "kind": "mismatch", "key": {"id": "7"}, "fields": ["amount"],
        "left": {"amount": "10.5"}, "right": {"amount": "10.51"}, "right_file": "other.csv", "right_line": 2,
    });
    assert_eq!((other.status, other.json()), (1, vec![expected]));
    assert_eq!(
        desk.run("diff sqlite:shop.db#orders other.csv --key id --tolerance amount=0.01").await.status,
        0
    );
    assert_eq!(desk.run("diff sqlite:shop.db#orders absent.csv --key id").await.status, 2);
    assert!(!desk.0.path().join("evenkeel.db").exists());
}

#[tokio::test]
async fn the_summary_marks_the_fields_that_differ_and_explains_the_totals() {
    let desk = Desk::with(&[
        ("a.csv", "id,amount,currency\n10,1.00,EUR\n9,5.00,EUR\n2,3.00,USD\n11,1.00,USD\n"),
        ("b.csv", "id,amount,currency\n9,5.25,EUR\n2,3,USD\n"),
    ]);
    let expected = "\
left   a.csv  4 rows
right  b.csv  2 rows

mismatch  id=9
              left a.csv:3  right b.csv:2
  * amount    5.00          5.25
    currency  EUR           EUR

only_left  id=10
    left a.csv:2  amount=1.00  currency=EUR

1 more not shown; --format json or --format csv lists all

1 equal, 3 different: 2 only_left, 1 mismatch

totals  left  right  left - right  only_left  mismatch
EUR     6.00   5.25          0.75       1.00     -0.25
USD     4.00      3          1.00       1.00         0
";
    let ran =
        desk.run("diff a.csv b.csv --key id --field amount:decimal --field currency:text --show 2").await;
    assert_eq!((ran.out.as_str(), ran.err.as_str()), (expected, ""));
}

#[tokio::test]
async fn flags_and_a_file_of_settings_say_the_same() {
    let settings = r#"
        key = ["id"]
        fields = { amount = "decimal", status = "text" }
        left = { file = "ours.csv" }
        [right]
        file = "{date:%Y%m%d}.csv"
        columns = { id = "Order No", amount = "Cents" }
        where = "Test = false"
        map.status = { SUCCESS = "${STATE}" }
        scale.amount = "0.01"
        sum_by = ["id"]"#;
    let desk = Desk::with(&[
        ("ours.csv", "id,amount,status\n1,10.50,paid\n2,1.00,paid\n"),
        (
            "20260304.csv",
            "Order No,Cents,Status,Test\n1,1000,SUCCESS,no\n1,50,SUCCESS,no\n2,100,SUCCESS,yes\n",
        ),
        ("job.toml", settings),
    ]);
    let by_file = desk.run("diff --settings job.toml --var date=2026-03-04 --format json").await;
    let flags = "diff ours.csv 20260304.csv --key id --format json --right columns.id=Order~No
        --right columns.amount=Cents --right where=Test~=~false --right map.status.SUCCESS=paid
        --right scale.amount=0.01 --right sum_by=id";
    assert_eq!(
        by_file.json().iter().map(|it| (&it["kind"], &it["key"])).collect::<Vec<_>>(),
        [(&json!("only_left"), &json!({"id": "2"}))]
    );
    assert_eq!(desk.run(flags).await.out, by_file.out);
    assert_eq!(desk.run(&format!("{flags} --only 1")).await.status, 0);
    assert!(desk.run(&format!("{flags} --right encodng=gbk")).await.err.contains("did you mean `encoding`"));
}

#[tokio::test]
async fn an_error_prints_no_difference_and_gives_the_flag_that_settles_it() {
    let desk = Desk::with(&[("a.csv", "id,day\n1,2026-04-03\n2,\n"), ("b.csv", "id,day\n1,03/04/2026\n")]);
    let refused = desk.run("diff a.csv b.csv --key id --field day:date --format json").await;
    assert_eq!((refused.status, refused.out.as_str()), (2, ""));
    assert!(
        refused.err.contains("b.csv, line 2: column \"day\"") && refused.err.contains("--right date_order="),
        "{refused:?}"
    );
    assert_eq!(
        desk.run("diff a.csv b.csv --key id --field day:date --right date_order=dmy --format json")
            .await
            .json()
            .len(),
        1
    );
}

#[tokio::test]
async fn no_spelling_of_a_source_shows_its_password() {
    let desk = Desk::with(&[("a.csv", "id\n1\n")]);
    for source in [
        "oracle://app:hunter2@127.0.0.1/shop#t",
        "postgres://app:12#hunter2@127.0.0.1/shop",
        "mysql://app:hunter2@127.0.0.1/shop",
        "a.csv --set file=postgres://app:hunter2@127.0.0.1/shop",
        "a.csv --set headers=Bearer~hunter2",
        "a.csv --set hunter2",
    ] {
        let ran = desk.run(&format!("preview {source}")).await;
        assert!(ran.status == 2 && !ran.err.contains("hunter2"), "{ran:?}");
    }
}

#[tokio::test]
async fn users_text_stays_text_in_a_spreadsheet_and_on_a_terminal() {
    let rows = "id,memo,amount\n1,=SUM(A1),-5.00\n2,\"@a,b\",-1+2\n3,\u{1b}[2Jx,\n";
    let desk = Desk::with(&[("a.csv", rows), ("none.csv", "id,memo,amount\n")]);
    let guarded = "id,memo,amount\n1,'=SUM(A1),-5.00\n2,\"'@a,b\",'-1+2\n3,\u{1b}[2Jx,\n";
    assert_eq!(desk.run("preview a.csv --format csv").await.out, guarded);
    assert_eq!(
        desk.run("diff a.csv none.csv --key id --field memo --only 1 --format csv").await.out,
        "kind,key.id,fields,left.memo,left_file,left_line,left_count,right.memo,right_file,right_line,right_count\n\
         only_left,1,,'=SUM(A1),a.csv,2,1,,,,0\n"
    );
    for arguments in ["preview a.csv", "diff a.csv none.csv --key id"] {
        let shown = desk.run(arguments).await.out;
        assert!(shown.contains("\\u{1b}[2Jx") && !shown.contains('\u{1b}'), "{shown}");
    }
}

#[tokio::test]
async fn preview_prints_flat_rows_with_a_presets_columns() {
    let report = "Report\nbalance_transaction_id,gross,currency,note\ntxn_1,-25.00,usd,\n";
    let ran = Desk::with(&[("a.csv", report)]).run("preview a.csv --preset stripe --format json").await;
    let row = json!({
        "id": "txn_1", "reference": null, "amount": "-25.00", "currency": "USD", "fee": null, "booked": null,
        "kind": "other", "balance_transaction_id": "txn_1", "gross": "-25.00", "note": null,
    });
    assert_eq!((ran.status, ran.json()), (0, vec![row]));
}

#[tokio::test]
async fn numbers_that_differ_only_as_text_come_with_the_flag_that_makes_them_equal() {
    let desk = Desk::with(&[
        ("a.csv", "id,fee,name\n1,10.50,x\n"),
        ("b.jsonl", r#"{"id":1,"fee":10.5,"name":"x"}"#),
    ]);
    let as_text = desk.run("diff a.csv b.jsonl --key id").await;
    assert!(as_text.status == 1 && as_text.out.contains("pass --tolerance fee=0\n"), "{as_text:?}");
    assert_eq!(desk.run("diff a.csv b.jsonl --key id --tolerance fee=0").await.status, 0);
}
