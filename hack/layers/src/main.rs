//! Fails if a module of capve imports from a layer above or beside its own. The layers are in `rules.rs`.
//!
//! Usage: `capve-layers [FOLDER]`, where the folder is `src` unless given.

mod resolve;
mod rules;
mod scan;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    env, fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

/// The text of each file, by its path from the crate's source folder.
type Sources = BTreeMap<PathBuf, String>;

fn main() -> ExitCode {
    let root = PathBuf::from(env::args_os().nth(1).unwrap_or("src".into()));
    let mut sources = Sources::new();
    if let Err(error) = read(&root, Path::new(""), &mut sources) {
        eprintln!("cannot read the sources in {}: {error}", root.display());
        return ExitCode::from(2);
    }
    let violations = rules::check(&sources);
    for violation in &violations {
        eprintln!("{}:{}: {}", root.join(&violation.file).display(), violation.line, violation.message);
    }
    if violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn read(root: &Path, folder: &Path, sources: &mut Sources) -> io::Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let path = folder.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            read(root, &path, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(path, fs::read_to_string(entry.path())?);
        }
    }
    Ok(())
}
