//! Keys, renamed columns, filters, maps, scales, tolerances, sums and totals.

use evenkeel_compare::{Settings, Side, Variables};
use serde_json::json;

use crate::fixture::{Folder, Outcome, assert_names, compare, comparison, finish, preview, refusal};

async fn files(left: (&str, &str), right: (&str, &str), matching: &str) -> Outcome {
    let folder = Folder::new();
    compare(&folder.file("left.csv", left.0, left.1), &folder.file("right.csv", right.0, right.1), matching)
        .await
}

#[tokio::test]
async fn a_mismatch_has_both_rows_as_they_were_spelled_and_their_lines() {
    let folder = Folder::new();
    let left = folder.file("left.csv", "id,amount,memo\n7,10.00,\n", "");
    let right = folder.file("right.csv", "memo,id,amount\n\n,007,10.01\n", "");
    let outcome =
        compare(&left, &right, "key = 'id'\nfields = { id = 'integer', amount = 'decimal', memo = 'text' }")
            .await;
    let expected = json!({
        "kind": "mismatch", "key": {"id": "7"}, "fields": ["amount"],
        "left": {"amount": "10.00", "memo": null}, "left_file": folder.path("left.csv"), "left_line": 2,
        "right": {"amount": "10.01", "memo": null}, "right_file": folder.path("right.csv"), "right_line": 3,
    });
    assert_eq!(outcome.differences, [expected]);
}

#[tokio::test]
async fn between_files_columns_are_text_and_those_not_shared_are_named() {
    let outcome =
        files(("id,amount,ours\n1,1.0,x\n", ""), ("id,amount,theirs\n1,1.00,y\n", ""), "key = 'id'").await;
    assert_eq!(outcome.brief(), ["mismatch 1 amount"]);
    let notes = outcome.summary.notes.join("\n");
    assert!(notes.contains("left: \"ours\"") && notes.contains("right: \"theirs\""), "{notes}");
}

#[tokio::test]
async fn a_repeated_key_is_one_duplicate_even_if_its_rows_are_equal() {
    let right = format!("id,v\n1,a\n2,b\n2,b\n{}", "3,c\n".repeat(25));
    let outcome = files(("id,v\n1,a\n1,a\n2,b\n", ""), (&right, ""), "key = 'id'").await;
    assert_eq!(outcome.brief(), ["duplicate 1", "duplicate 2", "duplicate 3"]);
    let lines = |at: usize| {
        outcome.differences[at]["right_rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| &row["line"])
            .collect::<Vec<_>>()
    };
    assert_eq!(lines(1), [3, 4]);
    assert_eq!((lines(2).len(), &outcome.differences[2]["right_count"]), (10, &json!(25)));
}

#[tokio::test]
async fn columns_are_renamed_filtered_and_mapped() {
    let bill = "Order No,State,Test\n1,SUCCESS,no\n2,REFUND,no\n3,SUCCESS,yes\n4,PENDING,no\n";
    let settings = r#"
        columns = { id = "Order No", status = "State" }
        where = "status != 'PENDING' and Test = false"
        map.status = { SUCCESS = "paid" }"#;
    let outcome = files(("id,status\n1,paid\n2,refunded\n", ""), (bill, settings), "key = 'id'").await;
    assert_eq!(outcome.brief(), ["mismatch 2 status"]);
    assert_eq!((outcome.summary.right.rows, outcome.summary.right.filtered), (2, 2));
}

#[test]
fn a_filter_compares_by_its_literals_type() {
    let folder = Folder::new();
    let rows = "id,Net Amount,day,memo\n1,9.5,25.03.2026,it's\n2,10,2026-03-26 23:00,a_b\n3,\"1,000.00\",2026-03-27,\n";
    for (filter, ids) in [
        ("\"Net Amount\" >= 10", "23"),
        ("day <= '2026-03-26'", "12"),
        ("day > '2026-03-26T22:00:00Z'", "23"),
        ("memo = 'it''s' or memo is null", "13"),
        ("memo != 'a_b'", "13"),
        ("memo like 'a%' or not (id in (2, 3))", "12"),
        ("id = 1 or id = 2 and memo is null", "1"),
        ("memo not like '%s' and memo is not null", "2"),
    ] {
        let kept = preview(&folder.file("a.csv", rows, &format!("where = '''{filter} '''"))).unwrap();
        assert_eq!(kept.iter().map(|row| row["id"].as_str().unwrap()).collect::<String>(), ids, "{filter}");
    }
    for filter in ["id =", "id = one", "(id = 1", "id = 1 2", "id = 'a", &"(".repeat(100_000)] {
        let settings =
            Settings { file: vec!["a.csv".into()], filter: Some(filter.into()), ..Settings::default() };
        assert_names(&Side::new(settings, &Variables::default()).unwrap_err(), &["`where`"]);
    }
}

#[tokio::test]
async fn minor_units_follow_each_rows_currency() {
    let units = "id,amount,currency\n1,10.50,usd\n2,1050,JPY\n3,1.050,KWD\n4,0.00001050,BTC\n";
    let minor = "id,amount,currency\n1,-1050,usd\n2,-1050,JPY\n3,-1050,KWD\n4,-1050,BTC\n";
    let scale = "scale.amount = '-minor'";
    files((units, ""), (minor, &format!("{scale}\nminor_units.BTC = 8")), "key = 'id'").await.assert_equal(4);

    let folder = Folder::new();
    let error =
        refusal(&folder.file("a.csv", units, ""), &folder.file("b.csv", minor, scale), "key = 'id'").await;
    assert_names(&error, &["b.csv, line 5", "BTC", "`minor_units`"]);
}

#[tokio::test]
async fn debit_and_credit_become_one_signed_amount() {
    let ours = ("id,amount\n1,5.00\n2,-7.25\n", "");
    let columns = "columns.amount = { credit = 'Credit', debit = 'Debit' }";
    files(ours, ("id,Debit,Credit\n1,,5\n2,7.25,\n", columns), "key = 'id'").await.assert_equal(2);
    let sign = "columns.amount = { column = 'Sum', sign = 'DC', positive = 'C', negative = 'D' }\nscale.amount = 0.01";
    files(ours, ("id,Sum,DC\n1,500,C\n2,725,D\n", sign), "key = 'id'").await.assert_equal(2);

    let (folder, negative) = (Folder::new(), "id,Debit,Credit\n1,,5\n2,-7.25,\n");
    let error =
        refusal(&folder.file("a.csv", ours.0, ""), &folder.file("b.csv", negative, columns), "key = 'id'")
            .await;
    assert_names(&error, &["line 3", "signed = true"]);
    files(ours, (negative, &columns.replace(" }", ", signed = true }")), "key = 'id'").await.assert_equal(2);
}

#[tokio::test]
async fn numbers_are_exact_past_38_digits_and_their_sums_do_not_overflow() {
    let nines = "9".repeat(38);
    let left = format!("id,amount\n1,{nines}\n2,{nines}\n3,0.{nines}1\n4,1e2\n");
    let right = format!("id,amount\n1,{nines}.000\n2,{}8\n3,0.{nines}2\n4,100\n", &nines[1..]);
    let outcome = files((&left, ""), (&right, ""), "key = 'id'\nfields.amount = 'decimal'").await;
    assert_eq!(outcome.brief(), ["mismatch 2 amount", "mismatch 3 amount"]);
    assert_eq!(outcome.summary.totals[0].gap().to_string(), format!("0.{nines}9"));
}

#[tokio::test]
async fn a_tolerance_is_inclusive_and_shows_in_the_totals() {
    let left = "id,amount,at\n1,10.00,2026-03-04T02:00:00Z\n2,10.00,2026-03-04T02:00:00Z\n";
    let right = "id,amount,at\n1,10.01,2026-03-04 10:00:05\n2,10.011,2026-03-04 09:59:54\n";
    let matching =
        "key = 'id'\nfields = { amount = { type = 'decimal', tolerance = '0.01' }, at.tolerance = '5s' }";
    let outcome = files((left, ""), (right, "timezone = 'Asia/Shanghai'"), matching).await;
    assert_eq!(outcome.brief(), ["mismatch 2 amount at"]);
    let total = &outcome.summary.totals[0];
    assert_eq!([total.tolerated.to_string(), total.mismatch.to_string()], ["-0.01", "-0.011"]);
}

#[tokio::test]
async fn a_time_that_a_clock_change_repeats_is_not_guessed() {
    let (folder, matching) = (Folder::new(), "key = 'id'\nfields.at = 'timestamp'");
    let utc = folder.file("utc.csv", "id,at\n1,2026-10-25T01:30:00Z\n", "");
    let berlin = |more| {
        folder.file(
            "berlin.csv",
            "id,at\n1,2026-10-25 02:30\n",
            &format!("timezone = 'Europe/Berlin'\n{more}"),
        )
    };
    assert_names(
        &refusal(&utc, &berlin(""), matching).await,
        &["berlin.csv, line 2", "occurs twice", "`clock_change`"],
    );
    compare(&utc, &berlin("clock_change = 'later'"), matching).await.assert_equal(1);
    assert_eq!(compare(&utc, &berlin("clock_change = 'earlier'"), matching).await.brief(), ["mismatch 1 at"]);
}

#[tokio::test]
async fn several_rows_are_summed_against_one() {
    let payouts = "id,amount,currency\nA,30.00,EUR\nB,5,EUR\nC,2,EUR\n";
    let payments = "id,payout,amount,currency\n1,A,10.25,EUR\n2,B,2,EUR\n3,A,19.75,EUR\n4,B,2,EUR\n5,C,1,EUR\n6,C,1,USD\n";
    let matching = "key = 'id'\nfields = { amount = 'decimal', currency = 'text' }";
    let outcome = files((payouts, ""), (payments, "sum_by = ['payout']"), matching).await;
    assert_eq!(outcome.brief(), ["mismatch B amount", "duplicate C"]);
    assert_eq!(
        (&outcome.differences[0]["right"]["amount"], &outcome.differences[0]["right_count"]),
        (&json!("4"), &json!(2))
    );
    let totals: Vec<_> =
        outcome.summary.totals.iter().map(|t| format!("{} {} {}", t.currency, t.left, t.right)).collect();
    assert_eq!(totals, ["EUR 37.00 35.00", "USD 0 1"]);
}

#[tokio::test]
async fn a_setting_that_would_do_nothing_is_refused() {
    let folder = Folder::new();
    for (settings, matching, named) in [
        ("map.stauts = { a = 'b' }", "key = 'id'", "stauts"),
        ("scale.amount = 'minor'", "key = 'id'", "currency"),
        ("sum_by = 'id'", "key = 'id'", "nothing to add up"),
        ("columns.amount = 'Gross'", "key = 'id'", "no column \"Gross\""),
        ("", "key = 'di'", "no column \"di\""),
        ("", "key = 'id'\nignore = 'nope'", "nope"),
        ("", "key = 'id'\nfields.amount = { type = 'decimal', tolerance = '5s' }", "tolerance"),
        ("", "key = []", "key"),
    ] {
        let (plain, set) = (
            folder.file("a.csv", "id,amount\n1,2\n", ""),
            folder.file("b.csv", "id,amount\n1,2\n", settings),
        );
        assert_names(&refusal(&plain, &set, matching).await, &[named]);
    }
}

#[tokio::test]
async fn one_key_of_a_file_can_be_checked() {
    let folder = Folder::new();
    let (left, right) =
        (folder.file("a.csv", "id,v\n1,a\n2,b\n3,c\n", ""), folder.file("b.csv", "id,v\n02,x\n", ""));
    let outcome =
        finish(comparison(&left, &right, "key = 'id'\nfields = { id = 'integer', v = 'text' }").only(["2"]))
            .await;
    assert_eq!(outcome.unwrap().brief(), ["mismatch 2 v"]);
}
