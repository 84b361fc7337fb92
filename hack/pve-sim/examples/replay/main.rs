//! Replays transcripts of Proxmox's own API code against pve-sim, and says where the two differ.
//!
//! `make test-transcripts` runs it. `docs/pve-sim.md` describes the format and what is compared.

mod compare;
mod credentials;
mod guests;
mod lag;
mod notes;
mod session;
#[cfg(test)]
mod tests;
mod transcript;
mod varying;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;

use self::session::Outcome;
use self::transcript::Transcript;

/// Replays every transcript in a folder against pve-sim.
#[derive(Parser)]
struct Args {
    folder: PathBuf,
    /// Fail unless this share of the exchanges agrees
    #[arg(long, value_name = "PERCENT", default_value_t = 0)]
    at_least: usize,
}

#[derive(Default)]
struct Report {
    agreed: usize,
    /// One line for each exchange that differs, and for each replay that ended early.
    lines: Vec<String>,
    /// Of the exchanges on routes that the simulator has, those that differ or were not reached.
    missed: usize,
    ended_early: usize,
    /// How many exchanges each file has on routes that the simulator lacks.
    unserved: BTreeMap<String, usize>,
}

impl Report {
    fn of(folder: &Path) -> Result<Self> {
        let entries =
            std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
        let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")));
        ensure!(!files.is_empty(), "{} has no transcripts; they are files named *.json", folder.display());
        files.sort();

        let mut report = Self::default();
        for file in files {
            let context = || format!("{} is not a transcript", file.display());
            let transcript =
                serde_json::from_slice(&std::fs::read(&file).with_context(context)?).with_context(context)?;
            report.add(&file.file_name().unwrap_or_default().to_string_lossy(), &transcript)?;
        }
        Ok(report)
    }

    fn add(&mut self, name: &str, transcript: &Transcript) -> Result<()> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        for (index, outcome) in runtime.block_on(session::replay(transcript)) {
            match outcome {
                Outcome::Agrees => self.agreed += 1,
                Outcome::Unserved => *self.unserved.entry(name.into()).or_default() += 1,
                Outcome::NotReached => self.missed += 1,
                Outcome::Differs(how) => {
                    self.missed += 1;
                    self.lines.push(format!("{name} #{index}: {how}"));
                }
                Outcome::Ends(why) => {
                    self.ended_early += 1;
                    self.lines.push(format!("{name} #{index}: the replay ends here: {why}"));
                }
            }
        }
        Ok(())
    }

    fn reaches(&self, percent: usize) -> bool {
        100 * self.agreed >= percent * (self.agreed + self.missed)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        if !self.unserved.is_empty() {
            let files = Vec::from_iter(self.unserved.iter().map(|(file, count)| format!("{file} {count}")));
            let total: usize = self.unserved.values().sum();
            writeln!(
                f,
                "\nLeft out, as pve-sim lacks their routes: {total} exchanges ({})",
                files.join(", ")
            )?;
        }
        writeln!(
            f,
            "Replays that ended early, whose later exchanges count as differing: {}",
            self.ended_early
        )?;
        write!(f, "{} of {} exchanges agree", self.agreed, self.agreed + self.missed)
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let report = Report::of(&args.folder)?;
    println!("{report}");
    Ok(if report.reaches(args.at_least) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
