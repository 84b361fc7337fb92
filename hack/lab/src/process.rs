//! A server that the lab started.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::sandbox::log_file;
use crate::wait::eventually;

/// Killed when dropped. Whatever is never dropped ends with the PID namespace of `hack/isolate`.
pub(crate) struct Process {
    name: String,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    pub fn spawn(name: &str, command: &mut Command) -> Result<Self> {
        let log = log_file(name)?;
        let file = File::create(&log)?;
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("starting {}", command.get_program().display()))?;
        Ok(Self { name: name.to_owned(), child: Mutex::new(child), log })
    }

    /// Waits until `probe` succeeds, but gives up at once if the process ends.
    pub async fn wait_until_serving(&self, probe: impl AsyncFn() -> Result<()>) -> Result<()> {
        let what = format!("{} to serve", self.name);
        let ended = eventually(&what, async || match self.exit_status() {
            Some(status) => Ok(Some(status)),
            None => probe().await.map(|()| None),
        });
        match ended.await.with_context(|| self.log_tail(20))? {
            Some(status) => bail!("{} ended with {status}\n{}", self.name, self.log_tail(20)),
            None => Ok(()),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.id().try_into()?), signal)?)
    }

    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill();
        let _ = child.wait();
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self, lines: usize) -> String {
        self.log_tail_about("", lines)
    }

    /// The last lines that mention `subject`, under a heading that names the whole log.
    pub fn log_tail_about(&self, subject: &str, lines: usize) -> String {
        let log = self.log();
        let about: Vec<_> = log.lines().filter(|line| line.contains(subject)).collect();
        let tail = &about[about.len().saturating_sub(lines)..];
        let tail: String = tail.iter().map(|line| format!("{line:.600}\n")).collect();
        format!("--- {}\n{tail}", self.log.display())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
