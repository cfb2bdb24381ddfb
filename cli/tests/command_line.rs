//! What the command does with no server at all.

use std::{fs, process::Command};

use tempfile::TempDir;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn with_config(text: &str) -> Self {
        let folder = Self::new();
        fs::write(folder.0.path().join("evenkeel.toml"), text).unwrap();
        folder
    }

    fn run(&self, line: &str) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_evenkeel"));
        let output = command.args(line.split(' ')).env_clear().current_dir(self.0.path()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    #[track_caller]
    fn refuses(&self, line: &str, expected: &str) {
        let (status, stdout, stderr) = self.run(line);
        assert_eq!((status, stdout.as_str()), (2, ""), "{stderr}");
        assert!(stderr.contains(expected), "{stderr}");
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn the_demo_ends_with_equal_books_and_can_be_run_again() {
    let folder = Folder::new();
    for _ in 0..2 {
        let (status, stdout, stderr) = folder.run("demo --orders 100 --once --format json");
        assert_eq!((status, stderr.as_str()), (0, ""));
        let outcome: serde_json::Value = serde_json::from_str(&stdout).unwrap();
        let number = |name: &str| outcome[name].as_u64().unwrap();
        assert_eq!(["orders", "invoices", "rolled_back", "differences"].map(number), [90, 90, 10, 0]);
        assert!(number("duplicates") >= 4 && number("stranded") >= 45, "{outcome}");
    }
    assert_eq!(folder.run("messages list --status published --format json").1.lines().count(), 180);
}

#[test]
fn only_migrate_and_demo_create_the_default_database() {
    let folder = Folder::new();
    for line in ["status", "messages list", "relay"] {
        folder.refuses(line, "evenkeel migrate");
    }
    assert_eq!(folder.run("migrate --print").0, 0);
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 0);
    assert_eq!(folder.run("migrate").0, 0);
    assert_eq!(folder.run("status").0, 0);
    folder.refuses("relay", "nowhere to publish to");
    folder.refuses("messages discard", "say which messages");
    folder.refuses("messages show 42", "no message has the id");
    folder.refuses("dead-letters retry 42", "no dead letter has the id");
}

#[test]
fn bad_settings_are_named_and_their_secrets_are_not() {
    let consumer = "[consumers.billing]\ntopics = ['orders']\nsql = 'SELECT 1'\n";
    for (config, expected) in [
        ("[databse]\nurl = 'x'", "did you mean `database`?"),
        (&format!("{consumer}max_attemps = 3"), "did you mean `max_attempts`?"),
        (&format!("{consumer}args = ['body']"), "unknown argument \"body\""),
        (&format!("{consumer}timeout = 'soon'"), "not a length of time"),
        (&consumer.replace("orders", "my orders"), "cannot name a topic"),
        ("database = 'postgres://app:hunter2@db'", "found text, expected"),
        ("[database]\nurl = '${NOT_SET}'", "NOT_SET is not set"),
        ("[database]\nurl = 'postgres://app:hunter2@db", "line 2"),
        ("[database]\nurl = 'oracle://app:hunter2@db'", "starts with postgres://"),
        ("[kafka]\nbrokers = 'b:1'\nproperties = { acks = 1 }", "`acks` is set by evenkeel"),
        ("[kafka]\nbrokers = 'b:1'\nproperties = { sasl.pasword = 'hunter2' }", "`sasl.pasword` is wrong"),
    ] {
        Folder::with_config(config).refuses("relay", expected);
    }
    Folder::new().refuses("--database-url oracle://app:hunter2@db status", "starts with postgres://");
}

#[test]
fn bash_completes_commands_and_flags() {
    let (status, script, _) = Folder::with_config("it reads no settings").run("completions bash");
    assert_eq!(status, 0);
    let folder = Folder::new();
    let ask = "COMP_WORDS=(evenkeel reconcile --dry) COMP_CWORD=2; _evenkeel evenkeel --dry reconcile; echo $COMPREPLY";
    fs::write(folder.0.path().join("script"), script + ask).unwrap();
    let output = Command::new("bash").arg(folder.0.path().join("script")).output().unwrap();
    assert_eq!(output.stdout, b"--dry-run\n");
    assert!(folder.run("reconcile --help").1.contains("evenkeel reconcile payments --dry-run"));
}

#[test]
fn flags_may_spell_a_field_in_different_case() {
    let folder = Folder::new();
    fs::write(folder.0.path().join("a.csv"), "id,amount\n1,1.00\n").unwrap();
    fs::write(folder.0.path().join("b.csv"), "id,amount\n1,1.01\n").unwrap();
    let diff = "diff a.csv b.csv --key id --field Amount:decimal";
    assert_eq!((folder.run(diff).0, folder.run(&format!("{diff} --tolerance amount=0.01")).0), (1, 0));
}
