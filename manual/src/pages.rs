/// The README, or a page under `docs/`.
#[derive(Debug)]
pub struct Page {
    /// Its file's name, in lower case and with no extension.
    pub name: String,
    /// Its Markdown.
    pub text: String,
}

/// A fenced block.
#[derive(Debug)]
pub struct Sample<'a> {
    /// What follows its opening fence.
    pub language: &'a str,
    /// Where it starts.
    pub line: usize,
    /// What is between the fences.
    pub text: &'a str,
}

/// The pages of the repository in this folder. A packaged crate has none beside it.
pub fn pages(repository: &Path) -> Vec<Page> {
    let docs = fs::read_dir(repository.join("docs")).into_iter().flatten().map(|entry| entry.unwrap().path());
    let paths = docs.chain([repository.join("README.md")]);
    let page = |path: std::path::PathBuf| {
        let name = path.file_name()?.to_str()?.strip_suffix(".md")?.to_lowercase();
        Some(Page { name, text: fs::read_to_string(path).ok()? })
    };
    paths.filter_map(page).collect()
}

/// A page's fenced blocks, in order.
pub fn samples(page: &str) -> impl Iterator<Item = Sample<'_>> {
    let mut line = 1;
    page.split("```").enumerate().filter_map(move |(index, piece)| {
        let starts_at = line;
        line += piece.matches('\n').count();
        let (language, text) = piece.split_once('\n').filter(|_| index % 2 == 1)?;
        Some(Sample { language, line: starts_at, text })
    })
}
