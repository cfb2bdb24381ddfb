//! Runs one program on two sides, measures it, and checks what it found.

use std::{
    env,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, BufReader},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use wait4::Wait4;

use super::{
    data::{COLUMNS, Data, Layout},
    stage::{Place, Stage},
};
use crate::report::Figures;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Program {
    Evenkeel,
    DuckDb,
    Reladiff,
}

/// A program and what it compares. Each writes every difference, with both rows, to a file.
#[derive(Clone, Copy)]
pub(super) struct Contender {
    pub program: Program,
    pub sides: [(Data, Place); 2],
}

impl Contender {
    pub(super) fn is_peer(&self) -> bool {
        self.program != Program::Evenkeel
    }

    pub(super) async fn command(&self, stage: &mut Stage) -> Result<Command> {
        let [(data, place), (other_data, other_place)] = self.sides;
        let [left, right] = [stage.put(data, place).await?, stage.put(other_data, other_place).await?];
        let mut command;
        match self.program {
            Program::Evenkeel => {
                command = Command::new(env::current_exe()?.with_file_name("evenkeel"));
                let source =
                    |name, place| if matches!(place, Place::File(_)) { name } else { name + "#payments" };
                let key = if data.text_keys { "id:text" } else { "id:integer" };
                command.args([
                    "diff",
                    &source(left, place),
                    &source(right, other_place),
                    "--key=id",
                    "--format=json",
                ]);
                let fields = [
                    key,
                    "customer:text",
                    "amount:decimal",
                    "currency:text",
                    "status:text",
                    "created_at:timestamp",
                ];
                command.args(fields.map(|field| format!("--field={field}")));
            }
            Program::DuckDb => {
                command = stage.peer("duckdb_cli/duckdb")?;
                command.args(["-c", &full_outer_join(&left, &right, data, place)]);
            }
            Program::Reladiff => {
                command = stage.peer("bin/reladiff")?;
                // It wraps its output to the terminal's width, even in a file.
                command.env("COLUMNS", "1000");
                let [left, right] = [left, right].map(|url| url.replacen("postgres:", "postgresql:", 1));
                command.args([
                    &left,
                    "payments",
                    &right,
                    "payments",
                    "--key-columns=id",
                    "--threads=2",
                    "--json",
                ]);
                command.args(COLUMNS.split(',').skip(1).map(|column| format!("--columns={column}")));
            }
        }
        Ok(command)
    }

    pub(super) fn measure(&self, command: &mut Command, stage: &Stage) -> Result<Figures> {
        let (output, errors) = (stage.folder.join("output"), stage.folder.join("errors"));
        command.current_dir(&stage.folder).stdout(File::create(&output)?).stderr(File::create(&errors)?);
        // Every run starts with its files in the page cache.
        for (data, place) in self.sides {
            if let Place::File(layout) = place {
                io::copy(&mut File::open(stage.folder.join(data.file_name(layout)))?, &mut io::sink())?;
            }
        }
        let start = Instant::now();
        let used = command.spawn().context("it cannot be started")?.wait4()?;
        let elapsed = start.elapsed();
        ensure!(
            used.status.code() == Some(i32::from(!self.is_peer())),
            "{}: {}",
            used.status,
            fs::read_to_string(&errors)?
        );

        // Sums of hashes compare millions of keys in no memory. A child's peak would include this process's.
        let hasher = RandomState::new();
        let digest =
            |(count, sum): (u64, u64), key: &str| (count + 1, sum.wrapping_add(hasher.hash_one(key)));
        let planted = self.sides[1].0.differing_keys().fold((0, 0), |so_far, key| digest(so_far, &key));
        let (mut found, mut last) = ((0, 0), String::new());
        for line in BufReader::new(File::open(&output)?).lines() {
            let line = line?;
            let key = self.key_in(&line).with_context(|| format!("no key in {line}"))?;
            // reladiff gives a changed row as two lines.
            if self.program != Program::Reladiff || key != last {
                found = digest(found, key);
            }
            key.clone_into(&mut last);
        }
        ensure!(found == planted, "it reported {} keys, not the {} planted ones", found.0, planted.0);
        fs::remove_file(output)?;
        Ok(vec![
            ("seconds", elapsed.as_secs_f64()),
            ("peak MB", used.rusage.maxrss as f64 / 1e6),
            ("own processor seconds", (used.rusage.utime + used.rusage.stime).as_secs_f64()),
        ])
    }

    fn key_in<'a>(&self, line: &'a str) -> Option<&'a str> {
        let before = if self.program == Program::Reladiff { "\", [" } else { "\"id\":" };
        line.split_once(before)?.1.split(|c: char| !c.is_ascii_alphanumeric()).find(|word| !word.is_empty())
    }
}

/// It is given the types and the dialect, so it spends no time on detecting them.
fn full_outer_join(left: &str, right: &str, data: Data, place: Place) -> String {
    let key = if data.text_keys { "VARCHAR" } else { "BIGINT" };
    let columns = format!(
        "{{id: '{key}', customer: 'VARCHAR', amount: 'DECIMAL(18, 4)', currency: 'VARCHAR', status: 'VARCHAR',
           created_at: 'TIMESTAMP'}}"
    );
    let [left, right] = [left, right].map(|path| match place {
        Place::File(Layout::JsonLines) => {
            format!("read_json('{path}', format = 'newline_delimited', columns = {columns})")
        }
        _ => format!("read_csv('{path}', header = true, auto_detect = false, columns = {columns})"),
    });
    let differs = COLUMNS.split(',').map(|column| format!("l.{column} IS DISTINCT FROM r.{column}"));
    format!(
        "COPY (SELECT coalesce(l.id, r.id) AS id, l, r
               FROM {left} l FULL OUTER JOIN {right} r ON l.id = r.id
               WHERE {})
         TO '/dev/stdout' (FORMAT json, USE_TMP_FILE false)",
        Vec::from_iter(differs).join(" OR ")
    )
}
