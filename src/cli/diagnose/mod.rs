//! `capve diagnose`: says what became of a VM's bootstrap. It only reads.

mod gone;
mod machine;
mod text;
mod vm;

pub(super) use self::text::render;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use tokio::time::Instant;

use super::{Output, management::Management};
use crate::api::report::{Report, Verdict};

const POLL: Duration = Duration::from_secs(2);

/// Say whether a VM's bootstrap succeeded, and if not, why
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true), after_help = "\
Examples:
  capve diagnose --vmid 1001               any cloud-init VM; needs PROXMOX_URL, PROXMOX_TOKEN, PROXMOX_SECRET
  capve diagnose demo-md-0-x7k2p -n demo   a Machine or PveMachine; needs only the kubeconfig

Exit status: 0 succeeded, 1 failed, 2 could not run, 3 pending or unknown.")]
pub struct Args {
    /// A Machine or PveMachine in the management cluster, or one that failed and is gone
    #[arg(group = "target")]
    machine: Option<String>,
    #[command(flatten)]
    management: Management,
    /// Any VM, read through its guest agent
    #[arg(long, value_name = "N", group = "target", conflicts_with_all = ["namespace", "kubeconfig", "context"])]
    vmid: Option<u32>,
    /// The VM's user-data, or - for standard input [default: the guest's own copy]
    #[arg(long, value_name = "FILE", conflicts_with = "machine")]
    user_data: Option<PathBuf>,
    /// Keep looking while the verdict is Pending
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "20m", requires = "wait", value_parser = duration)]
    timeout: Duration,
    #[arg(short, long, value_name = "FORMAT", value_enum, ignore_case = true, default_value_t)]
    output: Output,
}

/// Why the command could not run, in words for its user.
type Error = Box<dyn std::error::Error + Send + Sync>;

/// Something that has a report to give.
trait Patient {
    fn title(&self) -> String;
    async fn examine(&mut self, overdue: bool) -> Result<Report, Error>;
}

impl Args {
    pub async fn run(self) -> ExitCode {
        self.diagnose().await.unwrap_or_else(super::fail)
    }

    async fn diagnose(&self) -> Result<ExitCode, Error> {
        match self.vmid {
            Some(vmid) => self.attend(vm::Vm::find(vmid, self.user_data.as_deref()).await?).await,
            None => {
                let name = self.machine.as_deref().unwrap_or_default();
                self.attend(machine::Machine::find(name, &self.management).await?).await
            }
        }
    }

    async fn attend(&self, mut patient: impl Patient) -> Result<ExitCode, Error> {
        let started = Instant::now();
        let mut report = patient.examine(false).await?;
        let (mut overdue, mut said) = (false, String::new());
        while self.wait && !overdue && report.verdict == Verdict::Pending {
            if said != report.message {
                said.clone_from(&report.message);
                eprintln!("waiting: {said}");
            }
            tokio::time::sleep(POLL.min(self.timeout.saturating_sub(started.elapsed()))).await;
            overdue = started.elapsed() >= self.timeout;
            match patient.examine(overdue).await {
                Ok(next) => report = next,
                Err(error) if overdue => return Err(error),
                // An earlier read succeeded, so this error may pass.
                Err(error) => report.message = error.to_string(),
            }
        }
        let printed = super::print(&match self.output {
            Output::Text => text::render(&patient.title(), &report),
            Output::Json => serde_json::to_string_pretty(&report)? + "\n",
        });
        Ok(match report.verdict {
            _ if printed != ExitCode::SUCCESS => printed,
            Verdict::Succeeded => ExitCode::SUCCESS,
            Verdict::Failed => ExitCode::from(1),
            Verdict::Pending | Verdict::Unknown => ExitCode::from(3),
        })
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let spelt = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    text.parse().ok().map(Duration::from_secs).or_else(spelt).ok_or("write it like 90s, 5m or 1h30m")
}
