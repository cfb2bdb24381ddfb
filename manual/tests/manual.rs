//! The manual's samples compile, parse or run, and its links lead somewhere.

use std::{fs, process::Stdio};

use evenkeel_manual::{Page, Sample, pages, samples};
use evenkeel_tests::{evenkeel, repository, until};
use tokio::process::Command;

#[allow(warnings, clippy::all, reason = "samples leave values unused, and are never called")]
mod compiled {
    include!("../context/all.rs");
    include!(concat!(env!("OUT_DIR"), "/samples.rs"));
}

fn each_sample(language: &str, mut check: impl FnMut(&str, &Sample<'_>)) -> usize {
    let mut count = 0;
    for Page { name, text } in pages(&repository()) {
        for sample in samples(&text).filter(|sample| sample.language == language) {
            check(&format!("{name}.md, line {}", sample.line), &sample);
            count += 1;
        }
    }
    assert!(count > 5, "the pages were not found");
    count
}

#[test]
fn every_rust_sample_was_compiled() {
    assert_eq!(each_sample("rust", |_, _| {}), compiled::COUNT);
}

#[test]
fn the_binary_accepts_every_configuration() {
    each_sample("toml", |place, Sample { text, .. }| {
        let folder = tempfile::tempdir().unwrap();
        let (mut command, has) =
            (evenkeel().into_std(), |table| text.lines().any(|line| line.starts_with(table)));
        for (name, _) in text.split("${").skip(1).filter_map(|rest| rest.split_once('}')) {
            let is_database = !name.contains("HOOK") && !name.contains("TOKEN");
            command.env(name, if is_database { "sqlite:sample.db" } else { "http://127.0.0.1:9/" });
        }
        let line = match () {
            () if has("[dependencies]") => return,
            // It reads its settings whole before it asks for the date, and so reaches no source.
            () if has("[right]") => "diff --settings evenkeel.toml",
            () if has("[jobs.") && !has("[shards") && !text.contains("://") => "migrate",
            () => "migrate --print",
        };
        fs::write(folder.path().join("evenkeel.toml"), text).unwrap();
        let output = command.args(line.split(' ')).current_dir(folder.path()).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        let lacks_only_input =
            has("[right]") && ["\"date\"", "left"].iter().any(|input| error.contains(input));
        assert!(
            output.status.success() || (lacks_only_input && !error.contains("evenkeel.toml")),
            "{place}: {error}"
        );
    });
}

#[test]
fn the_binary_knows_every_command_and_flag() {
    each_sample("sh", |place, sample| {
        for line in sample.text.replace("\\\n", " ").lines().filter_map(|line| line.strip_prefix("evenkeel "))
        {
            let words = shlex::split(line).unwrap();
            let words = words.iter().take_while(|word| !["|", ">", "<", "&", "&&"].contains(&word.as_str()));
            let output = evenkeel().into_std().args(words).arg("--help").output().unwrap();
            assert!(output.status.success(), "{place}: {}", String::from_utf8_lossy(&output.stderr));
        }
    });
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    for Page { name, text } in pages(&repository()) {
        let folder = repository().join(if name == "readme" { "" } else { "docs" });
        let prose = text.split("```").step_by(2).flat_map(|prose| prose.split("](").skip(1));
        for (link, _) in
            prose.filter_map(|rest| rest.split_once(')')).filter(|(link, _)| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            assert!(folder.join(file).exists(), "{name}.md links to {link}");
            let slug = |heading: &str| {
                heading
                    .trim()
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(|it: char| !it.is_alphanumeric() && it != '-', "")
            };
            let target = fs::read_to_string(folder.join(file)).unwrap_or(text.clone());
            let mut headings = target
                .lines()
                .filter(|line| line.starts_with('#'))
                .map(|line| slug(line.trim_start_matches('#')));
            assert!(anchor.is_empty() || headings.any(|it| it == anchor), "{name}.md links to {link}");
        }
    }
}

/// Each `toml` block is added to the configuration, each `sh` block is run, and a `text` block is what it printed.
#[tokio::test]
async fn the_tutorial_does_what_it_says() {
    let (folder, tutorial) =
        (tempfile::tempdir().unwrap(), fs::read_to_string(repository().join("docs/tutorial.md")).unwrap());
    let programs = [evenkeel().as_std().get_program().into(), evenkeel_servers::install::sqlite3().unwrap()];
    let folders = programs.map(|program: std::path::PathBuf| program.parent().unwrap().display().to_string());
    let shell = async |script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).env_clear().env("PATH", format!("{}:/usr/bin:/bin", folders.join(":")));
        let output = shell.current_dir(folder.path()).output().await.unwrap();
        assert!(output.status.success(), "{script}{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let (mut config, mut printed, mut serve, mut checked) = (String::new(), String::new(), None, 0);
    for Sample { language, text, line } in samples(&tutorial) {
        match language {
            "toml" if !text.contains("[dependencies]") => {
                config += text;
                fs::write(folder.path().join("evenkeel.toml"), &config).unwrap();
            }
            "sh" if text.starts_with("evenkeel serve") => {
                let mut command = evenkeel();
                command
                    .args(["serve", "--listen=127.0.0.1:0"])
                    .current_dir(folder.path())
                    .stderr(Stdio::null());
                serve = Some(command.spawn().unwrap());
            }
            "sh" => printed = shell(text).await,
            "text" => {
                assert!(
                    text.lines().all(|expected| printed.contains(expected)),
                    "line {line}, but it printed:\n{printed}"
                );
                checked += 1;
            }
            _ => {}
        }
        let is_delivered = async || shell("evenkeel status --format json").await.contains("\"pending\":0");
        until("it has delivered", async || serve.is_none() || is_delivered().await).await;
    }
    assert!(checked >= 4);
}
