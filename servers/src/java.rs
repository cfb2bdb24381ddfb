//! Java programs, put together from Maven's artifacts.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::Run;
use crate::install::{Program, cached, lock, version};

const JAVA: Program = Program::versioned("java", |banner| version(banner) >= vec![17])
    .apt(&["default-jre-headless"])
    .conda("openjdk");
const MAVEN: Program = Program::any("mvn").apt(&["maven"]).conda("maven");

/// A logging backend that prints to standard error and needs no configuration.
pub const LOGGER: Artifact = Artifact { group: "org.slf4j", name: "slf4j-simple", version: "1.7.36" };

/// The coordinates of a jar.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Artifact {
    /// Maven's `groupId`.
    pub group: &'static str,
    /// Maven's `artifactId`.
    pub name: &'static str,
    /// An exact version.
    pub version: &'static str,
}

/// `java` with every jar of `folder` on its class path. The one in `JAVA_HOME` is preferred.
pub fn command(folder: &Path) -> Result<Command> {
    let mut command = Command::new(JAVA.locate()?);
    // A killed JVM would leave its statistics file behind.
    command.args(["-XX:-UsePerfData", "-cp"]).arg(folder.join("*"));
    Ok(command)
}

/// A folder with the artifacts and all that they need, downloaded once.
pub fn jars(name: &str, artifacts: &[Artifact]) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    artifacts.hash(&mut hasher);
    let project = cached(&format!("{name}-{:x}", hasher.finish()))?;
    let jars = project.join("jars");
    let _installing = lock(name)?;
    if !jars.exists() {
        eprintln!("Downloading {name} with Maven to {}", project.display());
        fs::create_dir_all(&project)?;
        fs::write(project.join("pom.xml"), pom(artifacts))?;
        let java = JAVA.locate()?.canonicalize()?;
        Command::new(MAVEN.locate()?)
            .args(["--batch-mode", "--quiet", "dependency:copy-dependencies"])
            .args(["-DincludeScope=runtime", "-DoutputDirectory=partial"])
            .envs(java.ancestors().nth(2).map(|home| ("JAVA_HOME", home)))
            .current_dir(&project)
            .run()?;
        fs::rename(project.join("partial"), &jars)?;
    }
    Ok(jars)
}

fn pom(artifacts: &[Artifact]) -> String {
    let coordinates = |&Artifact { group, name, version }: &Artifact| {
        format!("<groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>")
    };
    let project = coordinates(&Artifact { group: "evenkeel", name: "jars", version: "1" });
    let needs: String =
        artifacts.iter().map(|it| format!("<dependency>{}</dependency>", coordinates(it))).collect();
    format!(
        "<project><modelVersion>4.0.0</modelVersion>{project}<dependencies>{needs}</dependencies></project>"
    )
}
