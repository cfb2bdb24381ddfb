//! A job's side, which may depend on the period.

use std::{fmt, sync::Arc};

use evenkeel_compare::{Settings, Side, Source, Variables};
use evenkeel_store::{DatabaseUrl, Dialect, Result};
use jiff::{Timestamp, tz::TimeZone};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{Period, period::zone_name};
use crate::definition::Described;

/// The bounds that stand in for "any time". Every database's timestamps can be compared with them.
const ALL_TIME: [Timestamp; 2] = [Timestamp::constant(86_400, 0), Timestamp::constant(32_503_680_000, 0)];

/// Where one side's rows come from, as in `[jobs.NAME.left]`.
#[derive(Clone, Deserialize)]
#[serde(from = "Settings")]
pub struct Feed(Origin);

type ByPeriod = dyn Fn(&Period) -> evenkeel_compare::Result<Side> + Send + Sync;

#[derive(Clone)]
enum Origin {
    Settings(Arc<Settings>),
    Whole(Side),
    ByPeriod(Arc<ByPeriod>),
}

/// Which of a side's rows are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Period,
    /// Those of any period, as far as [`Feed::reaches_everywhere`].
    Everywhere,
}

impl From<Settings> for Feed {
    fn from(mut settings: Settings) -> Self {
        // MySQL and SQLite compare times as text in this spelling, and would misread ISO 8601 in silence.
        if settings.dialect().is_some_and(|dialect| dialect != Dialect::Postgres) {
            let bounds =
                settings.args.iter_mut().filter(|arg| matches!(arg.as_str(), "period.start" | "period.end"));
            bounds.for_each(|arg| *arg += ".utc");
        }
        Self(Origin::Settings(Arc::new(settings)))
    }
}

impl Feed {
    /// A whole table.
    pub fn table(database: DatabaseUrl, table: &str) -> Self {
        Settings { database: Some(database), table: Some(table.into()), ..Settings::default() }.into()
    }

    /// A query, with variables such as `period.start` for its parameters.
    pub fn query<'a>(database: DatabaseUrl, query: &str, args: impl IntoIterator<Item = &'a str>) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Settings { database: Some(database), query: Some(query.into()), args, ..Settings::default() }.into()
    }

    /// A file or a pattern, in which `{date}` is the period's.
    pub fn file(path: &str) -> Self {
        Settings { file: vec![path.into()], ..Settings::default() }.into()
    }

    /// A source of your own that is the same for every run.
    pub fn custom(source: impl Source) -> Result<Self> {
        Ok(Self(Origin::Whole(Side::custom(source, Settings::default())?)))
    }

    /// A source of your own for each period.
    pub fn by_period<S: Source>(source: impl Fn(&Period) -> S + Send + Sync + 'static) -> Self {
        Self(Origin::ByPeriod(Arc::new(move |period| Side::custom(source(period), Settings::default()))))
    }

    /// What people call it, if its settings say.
    pub fn label(&self) -> Option<&str> {
        self.settings()?.label.as_deref()
    }

    pub(crate) fn settings(&self) -> Option<&Settings> {
        if let Origin::Settings(settings) = &self.0 { Some(settings) } else { None }
    }

    /// Its database, if it is a table or a query in just one.
    pub fn database(&self) -> Option<&DatabaseUrl> {
        self.settings()?.database.as_ref()
    }

    /// Its database, or its shards.
    pub fn databases(&self) -> impl Iterator<Item = &DatabaseUrl> {
        self.settings().into_iter().flat_map(Settings::databases)
    }

    /// A file's rows are remembered. All other sources are read again.
    pub(crate) fn is_file(&self) -> bool {
        self.settings().is_some_and(|settings| !settings.file.is_empty())
    }

    pub(crate) fn has_lookup(&self) -> bool {
        self.settings().is_some_and(|settings| settings.lookup.is_some())
    }

    pub(crate) fn is_periodic(&self) -> bool {
        let Some(settings) = self.settings() else { return matches!(self.0, Origin::ByPeriod(_)) };
        let url = settings.url.iter().map(|url| &url.0);
        let mut templates = settings.file.iter().chain(&settings.fetch).chain(&settings.filter).chain(url);
        !settings.args.is_empty() || templates.any(|template| Variables::names(template).next().is_some())
    }

    /// Whether a key can be found whatever its period: by a `lookup`, or by a query with wider bounds.
    pub(crate) fn reaches_everywhere(&self) -> bool {
        let Some(settings) = self.settings().filter(|_| self.is_periodic()) else {
            return !self.is_periodic();
        };
        let is_bound = |name: &str| name.starts_with("period.");
        let widens = settings.dialect().is_some() && settings.args.iter().all(|name| is_bound(name));
        (widens || self.has_lookup())
            && settings.filter.iter().flat_map(|text| Variables::names(text)).all(is_bound)
    }

    /// Whether it can tell how many rows a key has in all periods together. A `lookup` may give only one of them, and a
    /// query that is summed may have added them up itself.
    pub(crate) fn counts_everywhere(&self) -> bool {
        let is_plain = self.settings().is_some_and(|it| it.lookup.is_none() && it.sum_by.is_empty());
        is_plain && self.reaches_everywhere()
    }

    /// The settings that decide which rows it has and what they say, without logins and tokens.
    pub(crate) fn describe(&self) -> Described {
        let Some(it) = self.settings() else { return Described::new() };
        // Instances may reach one database as different roles.
        let address = |url: &DatabaseUrl| url.to_string().rsplit('@').next().unwrap_or_default().to_owned();
        let words = |text: &String| text.split_whitespace().collect::<Vec<_>>().join(" ");
        let texts = [
            ("database", it.databases().map(address).collect::<Vec<_>>().join(", ")),
            ("table", it.table.clone().unwrap_or_default()),
            ("query", it.query.as_ref().map(words).unwrap_or_default()),
            ("args", it.args.join(", ")),
            ("file", it.file.join(", ")),
            (
                "url_sha256",
                it.url.as_ref().map(|url| hex::encode(Sha256::digest(&url.0))).unwrap_or_default(),
            ),
            ("where", it.filter.clone().unwrap_or_default()),
            ("timezone", it.timezone.as_ref().map(|zone| zone_name(&zone.0)).unwrap_or_default()),
        ];
        let others: [(&str, &dyn fmt::Debug); 15] = [
            ("preset", &it.preset),
            ("sheet", &it.sheet),
            ("entry", &it.entry),
            ("records", &it.records),
            ("footer_rows", &it.footer_rows),
            ("decimal_mark", &it.decimal_mark),
            ("date_order", &it.date_order),
            ("date_format", &it.date_format),
            ("null", &it.null),
            ("strip", &it.strip),
            ("columns", &it.columns),
            ("map", &it.map),
            ("scale", &it.scale),
            ("minor_units", &it.minor_units),
            ("sum_by", &it.sum_by),
        ];
        let all = texts.into_iter().chain(others.map(|(name, value)| (name, format!("{value:?}"))));
        let set = all.filter(|(_, text)| !["", "None", "0", "[]", "{}"].contains(&text.as_str()));
        set.map(|(name, text)| (name.into(), text)).collect()
    }

    pub(crate) fn side(&self, period: &Period, reach: Reach) -> Result<Side> {
        Ok(match &self.0 {
            Origin::Whole(side) => side.clone(),
            Origin::ByPeriod(side) => side(period)?,
            Origin::Settings(settings) => {
                let lookup =
                    settings.lookup.clone().filter(|_| reach == Reach::Everywhere || !self.is_periodic());
                Side::new(Settings { lookup, ..Settings::clone(settings) }, &variables(period, reach))?
            }
        })
    }
}

fn variables(period: &Period, reach: Reach) -> Variables {
    let bounds = match reach {
        Reach::Period => [period.start.clone(), period.end.clone()],
        Reach::Everywhere => ALL_TIME.map(|time| time.to_zoned_datetime(TimeZone::UTC)),
    };
    let named = Variables::default().with("date", period.date).with("hour", period.start.strftime("%H"));
    ["period.start", "period.end"].iter().zip(bounds).fold(named, |variables, (name, time)| {
        variables
            .with(*name, time.timestamp())
            .with(format!("{name}.utc"), time.timestamp().strftime("%F %T"))
            .with(format!("{name}.local"), time.strftime("%F %T"))
            .with(format!("{name}.unix"), time.timestamp().as_second())
    })
}

/// Says where the rows are, without a secret.
impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.settings() {
            Some(Settings { table: Some(table), .. }) => write!(f, "table {table}"),
            Some(Settings { query: Some(_), .. }) => f.write_str("a query"),
            Some(Settings { url: Some(_), .. }) => f.write_str("an API"),
            Some(Settings { file, .. }) => f.write_str(&file.join(", ")),
            None => f.write_str("the service's own source"),
        }
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
