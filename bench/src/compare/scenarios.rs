//! What is measured against what. Ratios are to each scenario's first contender.

use super::{
    contender::{Contender, Program},
    data::{Data, Layout, Version},
    stage::Place,
};

pub(super) struct Scenario {
    pub name: &'static str,
    pub about: &'static str,
    pub contenders: Vec<(&'static str, Contender)>,
}

pub(super) fn all(rows: u64) -> Vec<Scenario> {
    use {Layout::*, Version::*};
    let data = |version| Data { rows, version, text_keys: false };
    let ours = |left, right, version| Contender {
        program: Program::Evenkeel,
        sides: [(data(Left), left), (data(version), right)],
    };
    let files = |layout, version| ours(Place::File(layout), Place::File(layout), version);
    let tables = |place| ours(place, place, Right);
    let clean = files(Csv, Right);
    let changed = |change: &dyn Fn(Data) -> Data| Contender {
        sides: clean.sides.map(|(data, place)| (change(data), place)),
        ..clean
    };
    let against_duckdb = |name, about, ours: Contender| Scenario {
        name,
        about,
        contenders: vec![("evenkeel", ours), ("DuckDB", Contender { program: Program::DuckDb, ..ours })],
    };
    vec![
        against_duckdb("files", "Two unsorted CSV files with typed fields", clean),
        Scenario {
            name: "postgres",
            about: "Two PostgreSQL databases",
            contenders: vec![
                ("evenkeel", tables(Place::Postgres)),
                ("reladiff, 2 threads", Contender { program: Program::Reladiff, ..tables(Place::Postgres) }),
            ],
        },
        Scenario {
            name: "hard-files",
            about: "Harder files, against the clean case",
            contenders: vec![
                ("two files", clean),
                ("every row different", files(Csv, Raised)),
                ("amounts as 12.5000", files(Csv, Padded)),
                ("German amounts and times", files(Csv, German)),
            ],
        },
        Scenario {
            name: "hard-tables",
            about: "Tables, against the clean case",
            contenders: vec![
                ("two files", clean),
                ("PostgreSQL and a file", ours(Place::Postgres, Place::File(Csv), Right)),
                ("two PostgreSQL tables", tables(Place::Postgres)),
                ("MySQL and a file", ours(Place::MySql, Place::File(Csv), Right)),
                ("two MySQL tables", tables(Place::MySql)),
            ],
        },
        Scenario {
            name: "tenfold",
            about: "Ten times the rows, in the default memory budget",
            contenders: vec![
                ("two files", clean),
                ("ten times the rows", changed(&|data| Data { rows: 10 * rows, ..data })),
            ],
        },
        against_duckdb("small", "1,000 rows a side", changed(&|data| Data { rows: 1_000, ..data })),
        against_duckdb(
            "text-keys",
            "Keys of 32 hexadecimal digits",
            changed(&|data| Data { text_keys: true, ..data }),
        ),
        against_duckdb("all-different", "Every row different", files(Csv, Raised)),
        against_duckdb("quoted", "Every cell quoted, and CRLF", files(Quoted, Right)),
        against_duckdb("gzip", "Two gzipped files", files(Gzip, Right)),
        against_duckdb("json-lines", "Two JSON Lines files", files(JsonLines, Right)),
        Scenario {
            name: "sqlite",
            about: "Two SQLite files, against the clean case",
            contenders: vec![("two files", clean), ("two SQLite tables", tables(Place::Sqlite))],
        },
    ]
}
