//! Gathers evidence from a guest, with as few calls as will settle the question.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cloud_init::{Error, Outcome};
use super::{Format, Guest, GuestError, Payload, log};

/// What is known about a machine without asking its guest.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub payload: &'a Payload,
    /// The instance-id in its seed, if that is unique to this machine.
    pub instance_id: Option<&'a str>,
    pub witness: &'a Witness,
    pub node_joined: bool,
    /// The deadline has passed, so the report should explain what it is waiting for.
    pub overdue: bool,
    /// The time since the VM was started for the very first time.
    pub running_for: Option<Duration>,
}

/// What earlier looks at a guest have established. The caller keeps it between looks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Witness {
    /// The first boot that was seen; empty if the guest does not number its boots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) boot_id: Option<String>,
    /// The last thorough look found trouble that a glance would miss.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) troubled: bool,
    /// The agent fell silent after a log could not be read, as it does while it is still busy with that read. The
    /// next look does without the logs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) jammed: bool,
    /// How many looks have found the bootstrap failed, and the output log still behind.
    #[serde(skip_serializing_if = "is_zero")]
    pub(super) waits_for_log: u8,
}

fn is_zero(count: &u8) -> bool {
    *count == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Has it finished? One read while it has not.
    Glance,
    /// Also finds a guest that will never finish.
    Thorough,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum File {
    Result,
    Status,
    Log,
    /// cloud-init's own log.
    DebugLog,
    /// What the seed's script has kept of the kubelet's and its containers' logs.
    CrashReport,
    Sentinel,
    WindowsSentinel,
    WindowsLog,
    /// Written by kubeadm's bootstrap data, once per instance, to a directory that a reboot empties.
    Placeholder,
    /// Holds the time at which cloud-init began to run the instance's commands.
    Semaphore,
    BootFinished,
    InstanceId,
    Disabled,
    DisabledByHand,
    KernelCommandLine,
    Hostname,
    Uptime,
    BootId,
}

impl File {
    const LOGS: [Self; 4] = [Self::Log, Self::DebugLog, Self::CrashReport, Self::WindowsLog];

    pub(super) fn is_log(path: &str) -> bool {
        Self::LOGS.iter().any(|log| log.path() == path)
    }

    pub(super) const fn path(self) -> &'static str {
        match self {
            Self::Result => "/run/cloud-init/result.json",
            Self::Status => "/run/cloud-init/status.json",
            Self::Log => "/var/log/cloud-init-output.log",
            Self::DebugLog => "/var/log/cloud-init.log",
            Self::CrashReport => "/run/capve-crash-report.log",
            Self::Sentinel => "/run/cluster-api/bootstrap-success.complete",
            Self::WindowsSentinel => r"C:\run\cluster-api\bootstrap-success.complete",
            Self::WindowsLog => r"C:\Program Files\Cloudbase Solutions\Cloudbase-Init\log\cloudbase-init.log",
            Self::Placeholder => "/run/cluster-api/placeholder",
            Self::Semaphore => "/var/lib/cloud/instance/sem/config_scripts_user",
            Self::BootFinished => "/var/lib/cloud/instance/boot-finished",
            Self::InstanceId => "/var/lib/cloud/data/instance-id",
            Self::Disabled => "/run/cloud-init/disabled",
            Self::DisabledByHand => "/etc/cloud/cloud-init.disabled",
            Self::KernelCommandLine => "/proc/cmdline",
            Self::Hostname => "/etc/hostname",
            Self::Uptime => "/proc/uptime",
            Self::BootId => "/proc/sys/kernel/random/boot_id",
        }
    }
}

/// The files read in one look. They may hold secrets, so there is no `Debug`.
#[derive(Clone, Default)]
pub struct Evidence {
    files: BTreeMap<File, Result<Option<Arc<str>>, GuestError>>,
    /// What cut the look short.
    pub(super) obstacle: Option<GuestError>,
}

impl Evidence {
    pub fn unreachable(error: GuestError) -> Self {
        Self { obstacle: Some(error), ..Self::default() }
    }

    /// False only when the agent was silent.
    pub fn answered(&self) -> bool {
        !matches!(self.obstacle, Some(GuestError::Silent(_)))
    }

    pub(super) fn text(&self, file: File) -> Option<&str> {
        self.files.get(&file)?.as_ref().ok()?.as_deref().map(str::trim_end)
    }

    pub(super) fn has(&self, file: File) -> bool {
        self.text(file).is_some()
    }

    /// The guest said that there is no such file. A file that was not read is neither had nor lacked.
    pub(super) fn lacks(&self, file: File) -> bool {
        matches!(self.files.get(&file), Some(Ok(None)))
    }

    pub(super) fn error(&self, file: File) -> Option<&GuestError> {
        self.files.get(&file)?.as_ref().err()
    }

    pub(super) fn is_jammed(&self) -> bool {
        !self.answered() && File::LOGS.iter().any(|log| self.error(*log).is_some())
    }

    /// Seconds since the guest's kernel started.
    pub(super) fn uptime(&self) -> Option<f64> {
        self.text(File::Uptime)?.split(' ').next()?.parse().ok()
    }

    pub(super) fn was_read(&self, file: File) -> bool {
        self.files.contains_key(&file)
    }
}

pub async fn gather(guest: &impl Guest, subject: &Subject<'_>, depth: Depth) -> Evidence {
    let mut look = Look { guest, evidence: Evidence::default(), skips_logs: subject.witness.jammed };
    let thorough = depth == Depth::Thorough || subject.overdue || subject.witness.troubled;
    let outcome = match subject.payload.format() {
        Format::Talos => look.need(File::Sentinel).await.map(drop),
        Format::Windows => look.at_windows(thorough).await,
        Format::Ignition => look.at_ignition(thorough).await,
        _ => look.at_cloud_init(subject, thorough).await,
    };
    Evidence { obstacle: outcome.err(), ..look.evidence }
}

struct Look<'a, G> {
    guest: &'a G,
    evidence: Evidence,
    skips_logs: bool,
}

impl<G: Guest> Look<'_, G> {
    /// The order matters: the sentinel's absence counts only if it is seen after the commands have ended.
    async fn at_cloud_init(&mut self, subject: &Subject<'_>, thorough: bool) -> Result<(), GuestError> {
        use File::*;

        if self.need(Result).await? {
            if self.need(Sentinel).await? {
                // Where no Node will bear the sentinel out, the log has to.
                let wants_log = thorough
                    || !subject.payload.expects_node()
                    || !Outcome::read(&self.evidence).errors.is_empty();
                return self.want(if wants_log { &[Status, Log] } else { &[Status] }).await;
            }
            self.want(&[Status, Log]).await?;
            self.circumstances().await?;
            self.reasons().await?;
            // A reboot in the middle of this look would have taken the sentinel, and the result with it.
            return match self.need(Result).await? {
                true => Ok(()),
                false => Err(GuestError::Silent("the guest restarted while it was being read".into())),
            };
        }
        if subject.witness.boot_id.is_none() {
            self.want(&[BootId, Disabled]).await?;
        }
        if !thorough && !self.evidence.has(Disabled) {
            return Ok(());
        }
        self.want(&[Status, Log]).await?;
        if !self.evidence.has(Status) {
            self.want(&[Disabled, DisabledByHand, KernelCommandLine, InstanceId, Uptime]).await?;
        } else if Outcome::read(&self.evidence).in_final_stage() {
            self.want(&[BootFinished]).await?;
            if self.evidence.has(BootFinished) || self.evidence.text(Log).is_some_and(log::mentions_full_disk)
            {
                self.circumstances().await?;
            }
        }
        if subject.running_for.is_none() {
            self.want(&[Uptime]).await?;
        }
        self.need(Sentinel).await.map(drop)
    }

    /// What it takes to tell whether the commands ran in this boot, an earlier one, or another machine's.
    async fn circumstances(&mut self) -> Result<(), GuestError> {
        use File::*;
        self.want(&[Placeholder, Semaphore, BootFinished, InstanceId, Hostname, Uptime, BootId]).await
    }

    /// The files that may know more of a failure than the output log does.
    async fn reasons(&mut self) -> Result<(), GuestError> {
        let output = self.evidence.text(File::Log).unwrap_or_default();
        let commands_failed = Outcome::read(&self.evidence).errors.iter().any(Error::is_of_commands);
        let wanted = [
            (File::DebugLog, output.is_empty() || !commands_failed && !self.evidence.has(File::Placeholder)),
            (File::CrashReport, output.contains("execution phase")),
        ];
        self.want(
            &wanted.into_iter().filter_map(|(file, is_wanted)| is_wanted.then_some(file)).collect::<Vec<_>>(),
        )
        .await
    }

    async fn at_ignition(&mut self, thorough: bool) -> Result<(), GuestError> {
        if !self.need(File::Sentinel).await? && thorough {
            // An image that runs cloud-init instead explains why nothing happens.
            self.want(&[File::Status]).await?;
        }
        Ok(())
    }

    async fn at_windows(&mut self, thorough: bool) -> Result<(), GuestError> {
        if !self.need(File::WindowsSentinel).await? && thorough {
            self.want(&[File::WindowsLog]).await?;
        }
        Ok(())
    }

    /// Reads a file that nothing can be said without, and tells whether it exists.
    async fn need(&mut self, file: File) -> Result<bool, GuestError> {
        let content = self.fetch(file).await?;
        let exists = content.is_some();
        self.evidence.files.insert(file, Ok(content));
        Ok(exists)
    }

    /// Reads files that we can do without, as long as the agent stays with us.
    async fn want(&mut self, files: &[File]) -> Result<(), GuestError> {
        for &file in files {
            if self.evidence.was_read(file) {
                continue;
            }
            let content =
                if File::LOGS.contains(&file) { self.fetch_log(file).await } else { self.fetch(file).await };
            match content {
                Ok(_) | Err(GuestError::Failed(_)) => self.evidence.files.insert(file, content),
                Err(error) => return Err(error),
            };
        }
        Ok(())
    }

    async fn fetch_log(&mut self, file: File) -> Result<Option<Arc<str>>, GuestError> {
        if self.skips_logs {
            return Err(GuestError::Failed(
                "an earlier read of it left the agent silent; it may be too long".into(),
            ));
        }
        match self.fetch(file).await {
            // A verdict is final, so its explanation is worth a second try.
            Err(error @ GuestError::Failed(_)) if self.evidence.has(File::Result) => {
                self.evidence.files.insert(file, Err(error));
                self.fetch(file).await
            }
            content => content,
        }
    }

    async fn fetch(&self, file: File) -> Result<Option<Arc<str>>, GuestError> {
        Ok(self.guest.read(file.path()).await?.map(|bytes| log::abridge(&bytes).into()))
    }
}
