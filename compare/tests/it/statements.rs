//! The presets give the standard columns, and refuse a statement whose own totals do not hold.

use serde_json::Value;

use crate::fixture::{Folder, assert_names, compare, gzip, preview, zip};

/// The standard columns of each row.
fn read(preset: &str, content: impl AsRef<[u8]>) -> evenkeel_compare::Result<Vec<String>> {
    let standard = |row: &Value| {
        ["id", "reference", "amount", "currency", "fee", "booked", "kind"]
            .map(|name| row[name].as_str().unwrap_or("-"))
            .join(" ")
    };
    Ok(preview(&Folder::new().file("statement", content, &format!("preset = '{preset}'")))?
        .iter()
        .map(standard)
        .collect())
}

const WECHAT: &str = "\u{feff}交易时间,微信订单号,商户订单号,交易状态,货币种类,应结订单金额,微信退款单号,商户退款单号,退款金额,商品名称,手续费,订单金额,申请退款金额\r
`2026-03-04 00:10:00,`4201,`o-1,`SUCCESS,`CNY,`95.00,`0,`0,`0.00,`茶,两盒 \"特级\",`0.57400,`100.00,`0.00\r
`2026-03-04 11:00:00,`4201,`o-1,`REFUND,`CNY,`0.00,`5001,`r-1,`19.00,`茶,`-0.11000,`0.00,`20.00\r
总交易单数,应结订单总金额,退款总金额,手续费总金额,订单总金额,申请退款总金额\r
`2.0,`95.00,`19.00,`0.46,`100.00,`20.00\r
";

#[test]
fn wechat_refunds_have_their_own_ids_and_a_negative_amount() {
    let rows = [
        "4201 o-1 100.00 CNY 0.57400 2026-03-04T00:10:00+08:00 payment",
        "5001 r-1 -20.00 CNY -0.11000 2026-03-04T11:00:00+08:00 refund",
    ];
    assert_eq!(read("wechat", WECHAT).unwrap(), rows);
    assert_eq!(read("wechat", gzip(WECHAT)).unwrap(), rows);
    assert_eq!(
        preview(&Folder::new().file("a.csv", WECHAT, "preset = 'wechat'")).unwrap()[0]["商品名称"],
        "茶,两盒 \"特级\""
    );

    let older = "交易时间,微信订单号,商户订单号,交易状态,总金额,微信退款单号,商户退款单号,退款金额\n\
        `2016-01-02 03:04:05,`42,`o,`REFUND,`0.00,`50,`r,`3.00\n总交易单数,总交易额,总退款金额\n`1,`0.00,`3.00";
    assert_eq!(read("wechat", older).unwrap(), ["50 r -3.00 CNY - 2016-01-02T03:04:05+08:00 refund"]);
}

#[test]
fn a_wechat_bill_may_be_empty_but_not_short_or_altered() {
    let lines: Vec<_> = WECHAT.lines().collect();
    assert_eq!(
        read("wechat", [lines[0], lines[3], "`0,`0.00,`0.00,`0.00,`0.00,`0.00"].join("\n")).unwrap(),
        [""; 0]
    );
    assert_names(&read("wechat", lines[..3].join("\n")).unwrap_err(), &["cut off"]);
    assert_names(
        &read("wechat", [lines[0], lines[1], lines[3], lines[4]].join("\n")).unwrap_err(),
        &["总交易单数", "make 1"],
    );
    assert_names(
        &read("wechat", WECHAT.replacen("`100.00", "`100.01", 1)).unwrap_err(),
        &["订单总金额", "100.01"],
    );
}

#[tokio::test]
async fn a_presets_columns_are_typed_and_its_times_are_in_china() {
    let folder = Folder::new();
    let ours = "reference,amount,booked\no-1,100,2026-03-03T16:10:00Z\nr-1,-20,2026-03-04T03:00:00Z\n";
    let bill = folder.file("bill.csv", WECHAT, "preset = 'wechat'");
    compare(&folder.file("ours.csv", ours, ""), &bill, "key = 'reference'").await.assert_equal(2);
}

const ALIPAY: &str = "#支付宝业务明细查询
#账号：[2088]
#起始日期：[2026年03月04日 00:00:00]   终止日期：[2026年03月05日 00:00:00]
#-----业务明细列表-----
支付宝交易号,商户订单号,业务类型,商品名称,完成时间,订单金额（元）,商家实收（元）,退款批次号/请求号,服务费（元）,备注
2026001\t,o-1\t,交易\t,茶,2026-03-04 09:00:00,50.00,48.00,\t,-0.29,
2026001\t,o-1\t,退款\t,茶,2026-03-04 10:00:00,-10.00,-9.60,r-1\t,0.06,
#-----业务明细列表结束-----
#交易合计：1笔，商家实收共48.00元，商家优惠共2.00元
#退款合计：1笔，商家实收退款共-9.60元，商家优惠退款共-0.40元
#导出时间：[2026年03月05日 06:00:00]
";

fn gbk(text: &str) -> Vec<u8> {
    encoding_rs::GBK.encode(text).0.into_owned()
}

/// As Alipay packs it: the details and a summary, under names in GBK.
fn alipay(details: &str) -> Vec<u8> {
    let mut archive =
        zip(&[("1_DDDDDDDD(SSSS).csv", &gbk("#汇总\n合计,1\n")), ("1_DDDDDDDD.csv", &gbk(details))]);
    for (stand_in, name) in [("DDDDDDDD", gbk("业务明细")), ("SSSS", gbk("汇总"))] {
        while let Some(at) = archive.windows(name.len()).position(|bytes| bytes == stand_in.as_bytes()) {
            archive[at..at + name.len()].copy_from_slice(&name);
        }
    }
    archive
}

#[test]
fn alipay_is_read_from_its_archive_and_checked_against_its_sentences() {
    let rows = [
        "2026001 o-1 50.00 CNY 0.29 2026-03-04T09:00:00+08:00 payment",
        "2026001:r-1 r-1 -10.00 CNY -0.06 2026-03-04T10:00:00+08:00 refund",
    ];
    assert_eq!(read("alipay", alipay(ALIPAY)).unwrap(), rows);
    assert_eq!(read("alipay", format!("\u{feff}{ALIPAY}")).unwrap(), rows);
    assert_names(
        &read("alipay", alipay(&ALIPAY.replace(",48.00", ",47.00"))).unwrap_err(),
        &["业务明细.csv", "47.00"],
    );
    assert_names(
        &read("alipay", alipay(ALIPAY.split("#退款合计").next().unwrap())).unwrap_err(),
        &["cut off"],
    );

    let empty: Vec<_> = ALIPAY.lines().filter(|line| !line.starts_with("2026")).collect();
    let empty = empty.join("\n").replace("1笔", "0笔").replace("48.00", "0.00").replace("-9.60", "0.00");
    assert_eq!(read("alipay", alipay(&empty)).unwrap(), [""; 0]);
}

#[test]
fn stripe_columns_are_found_by_name() {
    let report = "reporting_category,gross,fee,currency,created_utc,source_id,balance_transaction_id\n\
        charge,25,0.95,usd,2026-03-04 10:11:12,ch_1,txn_1\npayout,-24.05,0,USD,2026-03-05 00:00:00,,txn_2\n";
    assert_eq!(
        read("stripe", report).unwrap(),
        [
            "txn_1 ch_1 25 USD 0.95 2026-03-04T10:11:12Z payment",
            "txn_2 - -24.05 USD 0 2026-03-05T00:00:00Z payout"
        ]
    );
    assert_names(&read("stripe", report.replace("gross", "net")).unwrap_err(), &["Stripe column gross"]);
    assert_names(
        &read("stripe", format!("{report}Total,0.95,0.95,,,,\n")).unwrap_err(),
        &["line 4", "`footer_rows`"],
    );
}

const MT940: &str = "{1:F01BANK}{4:\r
:20:ONE\r
:25:1002/3004\r
:28C:7/1\r
:60F:C251230EUR100,00\r
:61:2512310102CR50,NTRFinv-1//B1\r
more\r
:86:rent for Jan\r
uary: flat 2\r
:61:260230D1,5NCHGNONREF\r
:61:260301RC50,00NTRFinv-1//B2\r
:62F:C260301EUR98,50\r
-}\r
:20:TWO\r
:60F:D260301EUR1,\r
:62F:D260302EUR1,\r
";

#[test]
fn mt940_is_read_and_its_balances_checked() {
    let rows = [
        "B1 inv-1 50 EUR - 2026-01-02 payment",
        "- NONREF -1.5 EUR - 2026-02-28 fee",
        "B2 inv-1 -50.00 EUR - 2026-03-01 refund",
    ];
    assert_eq!(read("mt940", MT940).unwrap(), rows);
    assert_eq!(
        preview(&Folder::new().file("a.sta", MT940, "preset = 'mt940'")).unwrap()[0]["description"],
        "rent for January: flat 2"
    );
    assert_names(
        &read("mt940", MT940.replace("D1,5N", "D2,5N")).unwrap_err(),
        &["line 12", "98.50", "97.50"],
    );
    assert_names(&read("mt940", MT940.split(":62F:").next().unwrap()).unwrap_err(), &["cut off"]);
    let first = ":20:A\n:60F:C260301EUR1,\n:61:260301C2,NTRFx\n:62M:C260301EUR3,\n";
    let last = |opening| format!("{first}:20:A\n:60M:C260301EUR{opening},\n:62F:C260301EUR{opening},\n");
    assert_eq!(read("mt940", last(3)).unwrap().len(), 1);
    assert_names(&read("mt940", last(4)).unwrap_err(), &["the page before"]);
    assert_names(&read("mt940", first).unwrap_err(), &["cut off", ":62M:"]);
    assert_names(&read("mt940", "id,amount\n1,2\n").unwrap_err(), &["no MT940 statement"]);
}

const CAMT: &str = r#"<?xml version="1.0" encoding="ISO-8859-1"?>
<Document xmlns="urn:iso:std:iso:20022:tech:xsd:camt.053.001.08"><BkToCstmrStmt><Stmt><Id>S1</Id>
<Bal><Tp><CdOrPrtry><Cd>OPBD</Cd></CdOrPrtry></Tp><Amt Ccy="EUR">10</Amt><CdtDbtInd>DBIT</CdtDbtInd></Bal>
<Bal><Tp><CdOrPrtry><Cd>CLBD</Cd></CdOrPrtry></Tp><Amt Ccy="EUR">17.50</Amt><CdtDbtInd>CRDT</CdtDbtInd></Bal>
<Ntry><Amt Ccy="EUR">30.00</Amt><CdtDbtInd>CRDT</CdtDbtInd><Sts><Cd>BOOK</Cd></Sts>
 <BookgDt><Dt>2026-03-04</Dt></BookgDt><AcctSvcrRef>B1</AcctSvcrRef><NtryDtls>
 <TxDtls><Refs><AcctSvcrRef>B1-1</AcctSvcrRef><EndToEndId>Zoë&amp;1</EndToEndId></Refs><Amt Ccy="EUR">12.00</Amt></TxDtls>
 <TxDtls><Refs><EndToEndId>e-2</EndToEndId></Refs><AmtDtls><TxAmt><Amt Ccy="EUR">18.00</Amt></TxAmt></AmtDtls></TxDtls>
</NtryDtls></Ntry>
<Ntry><Amt Ccy="EUR">2.50</Amt><CdtDbtInd>DBIT</CdtDbtInd><Sts>BOOK</Sts><AcctSvcrRef>B2</AcctSvcrRef>
 <BookgDt><DtTm>2026-03-04T13:15:00+01:00</DtTm></BookgDt><BkTxCd><Domn><Fmly><SubFmlyCd>CHRG</SubFmlyCd></Fmly></Domn></BkTxCd></Ntry>
<Ntry><Amt Ccy="EUR">9</Amt><CdtDbtInd>DBIT</CdtDbtInd><Sts>PDNG</Sts>
 <NtryDtls><TxDtls><Refs><EndToEndId>e-3</EndToEndId></Refs><Amt Ccy="USD">10</Amt></TxDtls></NtryDtls></Ntry>
</Stmt></BkToCstmrStmt></Document>"#;

#[test]
fn camt053_gives_a_row_for_each_detail_and_checks_batches_and_balances() {
    let read = |document: &str| read("camt053", encoding_rs::WINDOWS_1252.encode(document).0);
    let rows = [
        "B1-1 Zoë&1 12.00 EUR - 2026-03-04 payment",
        "B1 e-2 18.00 EUR - 2026-03-04 payment",
        "B2 - -2.50 EUR - 2026-03-04T13:15:00+01:00 fee",
        "- e-3 -9 EUR - - payment",
    ];
    assert_eq!(read(CAMT).unwrap(), rows);
    assert_eq!(
        read(
            &CAMT
                .replace("</", "<\\")
                .replace("<?", "(?")
                .replace('<', "<c:")
                .replace("<c:\\", "</c:")
                .replace("(?", "<?")
        )
        .unwrap(),
        rows
    );
    assert_names(
        &read(&CAMT.replace("17.50", "17.51")).unwrap_err(),
        &["closing balance of statement \"S1\"", "17.50"],
    );
    assert_names(&read(&CAMT.replace("18.00", "8.00")).unwrap_err(), &["line 5", "amount of the entry"]);
    let (before, after) = CAMT.split_once("<TxDtls><Refs><EndToEndId>e-2").unwrap();
    let partial = before.replace("<NtryDtls>", "<NtryDtls><Btch><NbOfTxs>2</NbOfTxs></Btch>")
        + after.split_once("</TxDtls>").unwrap().1;
    assert_eq!(read(&partial).unwrap()[0], "B1 - 30.00 EUR - 2026-03-04 payment");
    assert_names(&read(CAMT.split("</Stmt>").next().unwrap()).unwrap_err(), &["cut off"]);
}
