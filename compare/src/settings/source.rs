//! One side's settings: where its rows are, how they are written, and how they become fields.

use std::{collections::BTreeMap, fmt, str::FromStr};

use evenkeel_store::{DatabaseUrl, Dialect, Length, Schema};
use serde::{Deserialize, Deserializer};

use super::{Bytes, Zone, scalar};
use crate::{
    Decimal,
    error::{Error, invalid, quoted},
};

/// The settings of one side, as in `[jobs.NAME.left]`. Exactly one of `database`, `shards`, `file` and `url` says
/// where the rows are.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// What people call this side, such as `Our books`.
    pub label: Option<String>,

    /// The database that holds `table` or answers `query`.
    pub database: Option<DatabaseUrl>,
    /// The databases that each hold a part of `table`, or give a part of the answer to `query`.
    #[serde(deserialize_with = "urls")]
    pub shards: Vec<DatabaseUrl>,
    /// A replica of `database`, or one for each of `shards`. It is read once it has caught up, and keys are looked up
    /// on its primary.
    #[serde(deserialize_with = "urls")]
    pub replica: Vec<DatabaseUrl>,
    /// How long a replica may take to catch up. The default is 30 s.
    #[serde(deserialize_with = "scalar::some")]
    pub max_lag: Option<Length>,
    /// Where evenkeel's own tables are, which tell of moving buckets and of a replica's lag.
    pub evenkeel_schema: Option<Schema>,
    /// A table or view, as `name` or `schema.name`.
    pub table: Option<String>,
    /// A `SELECT`, in the database's own placeholder style.
    pub query: Option<String>,
    /// The [`Variables`](super::Variables) that are bound to `query`, as text.
    #[serde(deserialize_with = "scalar::words")]
    pub args: Vec<String>,
    /// Reads one key: a `SELECT` that takes the key's values as text, or a URL with `{field}` in it.
    pub lookup: Option<Secret>,

    /// Paths or glob patterns. All the files together are the side.
    #[serde(deserialize_with = "scalar::words")]
    pub file: Vec<String>,
    /// A command and its arguments, which [`Side::fetch`](crate::Side::fetch) runs to get the files.
    pub fetch: Vec<String>,
    /// By default the extension decides, and an unknown one is CSV.
    pub format: Option<Format>,
    /// The provider whose statement this is.
    pub preset: Option<Preset>,
    /// The encoding of a file with no byte order mark. The default is UTF-8.
    pub encoding: Option<String>,
    /// What separates cells, or `tab`. By default the header shows it.
    pub delimiter: Option<String>,
    /// The line that names the columns. By default it is found.
    #[serde(deserialize_with = "scalar::some")]
    pub header_line: Option<u64>,
    /// How many rows at the end, such as totals, are not data.
    #[serde(deserialize_with = "scalar::word")]
    pub footer_rows: usize,
    /// The sheet of a workbook that has several.
    pub sheet: Option<String>,
    /// A glob pattern for the entries of a ZIP archive. By default all are read.
    pub entry: Option<String>,
    /// The most that one archive may unpack to.
    #[serde(deserialize_with = "scalar::some")]
    pub max_unpacked: Option<Bytes>,

    /// An HTTP API that answers GET with JSON.
    pub url: Option<Secret>,
    /// Headers for each request, such as `Authorization`.
    #[serde(deserialize_with = "headers")]
    pub headers: BTreeMap<String, Secret>,
    /// The dotted path of the records in a response.
    pub records: Option<String>,
    /// How the next page is asked for. By default a `Link` header is followed.
    pub paging: Paging,
    /// How long one request may take. The default is 30 s.
    #[serde(deserialize_with = "scalar::some")]
    pub timeout: Option<Length>,
    /// How often a failed request is repeated. The default is 5.
    #[serde(deserialize_with = "scalar::some")]
    pub retries: Option<u32>,

    /// Settles `1,234`.
    pub decimal_mark: Option<DecimalMark>,
    /// Settles `03/04/2026`.
    pub date_order: Option<DateOrder>,
    /// `strptime` patterns, or `unix`, `unix_ms` or `excel`, tried before the known spellings.
    #[serde(deserialize_with = "scalar::words")]
    pub date_format: Vec<String>,
    /// The zone of times that name none. The default is UTC.
    #[serde(deserialize_with = "scalar::some")]
    pub timezone: Option<Zone>,
    /// Settles a time that a clock change repeats or skips.
    pub clock_change: Option<ClockChange>,
    /// Words that mean NULL.
    #[serde(deserialize_with = "scalar::words")]
    pub null: Vec<String>,
    /// Units, such as `$`, that are dropped from numbers.
    #[serde(deserialize_with = "scalar::words")]
    pub strip: Vec<String>,

    /// Where each field comes from, if not from the column of its own name.
    pub columns: BTreeMap<String, Origin>,
    /// The condition that a row must meet to be compared, such as `status != 'PENDING'`.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// For each field, values and what they stand for.
    #[serde(deserialize_with = "scalar::tables")]
    pub map: BTreeMap<String, BTreeMap<String, String>>,
    /// For each field, what to multiply it by.
    #[serde(deserialize_with = "scalar::table")]
    pub scale: BTreeMap<String, Scale>,
    /// The decimal places of currencies that ISO 4217 lacks, or that the source counts in its own way.
    #[serde(deserialize_with = "scalar::table")]
    pub minor_units: BTreeMap<String, u8>,
    /// Adds up the rows that agree in these columns, one for each field of the key.
    #[serde(deserialize_with = "scalar::words")]
    pub sum_by: Vec<String>,
}

impl Settings {
    /// The kind of its database or its shards, if it is a table or a query.
    pub fn dialect(&self) -> Option<Dialect> {
        self.databases().next().map(DatabaseUrl::dialect)
    }

    /// Its database, or its shards.
    pub fn databases(&self) -> impl Iterator<Item = &DatabaseUrl> {
        self.database.iter().chain(&self.shards)
    }

    /// For values as evenkeel itself writes them.
    pub(crate) fn standard() -> Self {
        Self { decimal_mark: Some(DecimalMark::Point), ..Self::default() }
    }
}

fn urls<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<DatabaseUrl>, D::Error> {
    scalar::words(from)?.iter().map(|url| url.parse().map_err(serde::de::Error::custom)).collect()
}

/// serde's own message would repeat a token that was given in the wrong shape.
fn headers<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Secret>, D::Error> {
    BTreeMap::deserialize(from).map_err(|_| serde::de::Error::custom("expected a table of names and values"))
}

/// Text that may hold a credential, so `Debug` hides it.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// A file's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Cells between commas, semicolons, tabs or bars.
    #[serde(alias = "tsv")]
    Csv,
    /// An Excel workbook.
    Xlsx,
    /// One JSON object a line.
    #[serde(alias = "ndjson")]
    Jsonl,
}

/// A statement layout that is read, checked against its own totals, and given the standard columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    /// A WeChat Pay trade bill.
    Wechat,
    /// An Alipay merchant bill.
    Alipay,
    /// A Stripe balance or payout report.
    Stripe,
    /// An ISO 20022 bank statement.
    Camt053,
    /// A SWIFT bank statement.
    Mt940,
}

/// What stands between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum DecimalMark {
    /// `1,234.50`
    #[serde(rename = ".", alias = "point")]
    Point,
    /// `1.234,50`
    #[serde(rename = ",", alias = "comma")]
    Comma,
}

/// The order of a date's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    /// Day, month, year.
    Dmy,
    /// Month, day, year.
    Mdy,
    /// Year, month, day.
    Ymd,
}

/// Which of its two possible moments a wall-clock time means at a clock change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClockChange {
    /// The first.
    Earlier,
    /// The second.
    Later,
}

/// How an API's next page is asked for. At most one of `next`, `cursor`, `after`, `page` and `offset` is set.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paging {
    /// The path, in a response, of the next page's URL.
    pub next: Option<String>,
    /// The path, in a response, of the cursor to send as `param`.
    pub cursor: Option<String>,
    /// The field of a page's last record to send as `param`.
    pub after: Option<String>,
    /// The query parameter that takes `cursor` or `after`.
    pub param: Option<String>,
    /// The query parameter that takes a page number. Reading ends at an empty page.
    pub page: Option<String>,
    /// The number of the first page. The default is 1.
    #[serde(deserialize_with = "scalar::some")]
    pub first: Option<u64>,
    /// The query parameter that takes the count of records read so far. Reading ends at an empty page.
    pub offset: Option<String>,
    /// The path of a boolean that says whether more pages follow.
    pub more: Option<String>,
    /// The path of the count of all records, which the records read must equal.
    pub total: Option<String>,
}

/// Where a field's value comes from. It deserialises from a column's name, or from a table.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// A column of another name.
    Column(String),
    /// A constant, or a number made from two columns.
    Derived(Derivation),
}

/// A value that no single column holds.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a column's name, { value }, { credit, debit } or { column, sign, positive, negative }"
)]
pub enum Derivation {
    /// The same for every row.
    Constant {
        /// The value.
        #[serde(deserialize_with = "scalar::word")]
        value: String,
    },
    /// The credit less the debit.
    CreditDebit {
        /// The column of money coming in.
        credit: String,
        /// The column of money going out.
        debit: String,
        /// Whether debits carry their own minus sign. If this is not set, a negative debit is an error.
        #[serde(default, deserialize_with = "scalar::some")]
        signed: Option<bool>,
    },
    /// A number whose direction is in another column.
    Signed {
        /// The column of the number.
        column: String,
        /// The column of the direction.
        sign: String,
        /// The directions that leave the number as it is.
        #[serde(deserialize_with = "scalar::words")]
        positive: Vec<String>,
        /// The directions that negate it.
        #[serde(deserialize_with = "scalar::words")]
        negative: Vec<String>,
    },
}

impl Origin {
    pub(crate) fn columns(&self) -> Vec<&str> {
        match self {
            Self::Column(column) => vec![column],
            Self::Derived(Derivation::Constant { .. }) => vec![],
            Self::Derived(Derivation::CreditDebit { credit, debit, .. }) => vec![credit, debit],
            Self::Derived(Derivation::Signed { column, sign, .. }) => vec![column, sign],
        }
    }
}

impl<'de> Deserialize<'de> for Origin {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(from = "Derivation")]
        struct Long(Origin);

        impl From<Derivation> for Long {
            fn from(derivation: Derivation) -> Self {
                Self(Origin::Derived(derivation))
            }
        }
        scalar::word_or_table(from, |column| Long(Origin::Column(column))).map(|Long(origin)| origin)
    }
}

/// What a number is multiplied by: a factor such as `0.01` or `-1`, or `minor` or `-minor`.
#[derive(Clone, Debug, PartialEq)]
pub struct Scale {
    /// The constant factor.
    pub factor: Decimal,
    /// Whether the number also counts the minor unit of its row's currency: cents, yen or fils.
    pub minor: bool,
}

impl FromStr for Scale {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.parse::<Decimal>()) {
            ("minor", _) => Ok(Self { factor: 1.into(), minor: true }),
            ("-minor", _) => Ok(Self { factor: (-1).into(), minor: true }),
            (_, Ok(factor)) if !factor.is_zero() => Ok(Self { factor, minor: false }),
            _ => Err(invalid!("{} is not a scale such as 0.01, -1, minor or -minor", quoted(text))),
        }
    }
}
