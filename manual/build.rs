//! Turns each Rust sample of the manual into a function, after the lines of `context/PAGE.rs` if there are any.

use std::{env, fmt::Write, fs, path::Path};

include!("src/pages.rs");

fn main() {
    println!(
        "cargo::rerun-if-changed=../README.md\ncargo::rerun-if-changed=../docs\ncargo::rerun-if-changed=context"
    );
    let (mut code, mut count) = (String::new(), 0_usize);
    for Page { name, text } in pages(Path::new("..")) {
        let context = fs::read_to_string(format!("context/{name}.rs")).unwrap_or_default();
        for sample in samples(&text).filter(|sample| sample.language == "rust") {
            let (function, body) = (format!("{}_line_{}", name.replace('-', "_"), sample.line), sample.text);
            writeln!(
                code,
                "async fn {function}() -> anyhow::Result<()> {{\n{context}\n{{\n{body}}}\nOk(())\n}}"
            )
            .unwrap();
            count += 1;
        }
    }
    writeln!(code, "pub(super) const COUNT: usize = {count};").unwrap();
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("samples.rs"), code).unwrap();
}
