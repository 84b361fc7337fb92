//! The description of a guest that runs nothing, and plays a part.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::scripted::Scripted;
use super::{Boot, ExecResult, Guest};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It joins, and writes the sentinel if its user-data mentions it.
    #[default]
    Success,
    KubeadmFails,
    /// kubeadm fails and a later command succeeds, so cloud-init reports no error.
    KubeadmFailureMasked,
    Hangs,
    /// It joins, with Ignition (`sentinel`) or as Talos does (none).
    NoCloudInit {
        sentinel: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Agent {
    #[default]
    Answers,
    Absent,
    /// It answers, and refuses to open files or run programs.
    Blocked,
}

/// A guest whose bootstrap has just succeeded.
#[derive(Clone, Debug)]
pub struct Joined {
    pub vmid: u32,
    /// The host name.
    pub name: String,
    pub uuid: String,
    pub host: String,
    pub user_data: String,
    pub meta_data: String,
    pub addresses: Vec<IpAddr>,
}

/// A program that the agent is asked to run.
#[derive(Clone, Debug)]
pub struct Exec {
    pub vmid: u32,
    pub command: Vec<String>,
    pub input: Vec<u8>,
    /// Those written through the agent.
    pub files: BTreeMap<String, Vec<u8>>,
}

type Hook<F> = Option<Arc<F>>;
type FileWritten = dyn Fn(&Boot, &str, &[u8]) + Send + Sync;
type Program = dyn Fn(&Exec) -> Option<ExecResult> + Send + Sync;

/// Set through the methods of [`Script`].
#[derive(Clone, Default)]
pub struct Hooks {
    pub(super) joined: Hook<dyn Fn(&Joined) + Send + Sync>,
    pub(super) finished: Hook<dyn Fn(&Boot) + Send + Sync>,
    pub(super) file_write: Hook<FileWritten>,
    pub(super) exec: Hook<Program>,
}

#[derive(Clone, Default)]
pub struct Script {
    /// From power-on until the agent answers and the bootstrap commands begin.
    pub boot_delay: Duration,
    /// From then until the outcome.
    pub bootstrap_delay: Duration,
    pub outcome: Outcome,
    pub agent: Agent,
    pub ignores_shutdown: bool,
    /// Interface and CIDR, of a virtual IP or a pod network, say.
    pub extra_addresses: Vec<(String, String)>,
    /// More files, or others in place of the usual ones.
    pub files: BTreeMap<String, String>,
    pub hooks: Hooks,
}

impl Script {
    pub fn new(outcome: Outcome) -> Self {
        Self { outcome, ..Self::default() }
    }

    pub fn delays(self, boot_delay: Duration, bootstrap_delay: Duration) -> Self {
        Self { boot_delay, bootstrap_delay, ..self }
    }

    pub fn agent(self, agent: Agent) -> Self {
        Self { agent, ..self }
    }

    /// Called once, when the guest joins, whether or not anyone is looking.
    pub fn on_joined(mut self, hook: impl Fn(&Joined) + Send + Sync + 'static) -> Self {
        self.hooks.joined = Some(Arc::new(hook));
        self
    }

    /// Called when the bootstrap commands end, well or badly.
    pub fn on_finished(mut self, hook: impl Fn(&Boot) + Send + Sync + 'static) -> Self {
        self.hooks.finished = Some(Arc::new(hook));
        self
    }

    pub fn on_file_write(mut self, hook: impl Fn(&Boot, &str, &[u8]) + Send + Sync + 'static) -> Self {
        self.hooks.file_write = Some(Arc::new(hook));
        self
    }

    /// `None` leaves the command to the built-in `true`, `cat` and `cloud-init status`.
    pub fn on_exec(mut self, hook: impl Fn(&Exec) -> Option<ExecResult> + Send + Sync + 'static) -> Self {
        self.hooks.exec = Some(Arc::new(hook));
        self
    }

    pub fn guest(&self) -> Arc<dyn Guest> {
        Scripted::new(self.clone())
    }
}
