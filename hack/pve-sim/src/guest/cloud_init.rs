//! The files and logs of one boot, in the shapes that cloud-init 25 and kubeadm give them.

use std::time::Duration;

use serde_json::{Value, json};

use super::network::{self, Interface};
use super::{Boot, ExecResult, Outcome, Script};

/// The line that says why a scripted kubeadm failed.
pub const KUBEADM_ERROR: &str = "[ERROR FileContent--proc-sys-net-ipv4-ip_forward]: /proc/sys/net/ipv4/ip_forward contents are not set to 1";

const VERSION: &str = "25.1.4";
const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";
const SCRIPTS_FAILED: &str =
    "('scripts_user', RuntimeError('Runparts: 1 failures (runcmd) in 1 attempted commands'))";
const SCRIPTS_WARNING: &str =
    "Failed to run module scripts_user (scripts in /var/lib/cloud/instance/scripts)";
const FALLBACK_WARNING: &str = "Used fallback datasource";

/// One boot. What it shows is a function of the uptime.
pub(super) struct Run {
    pub boot: Boot,
    pub instance_id: String,
    pub hostname: String,
    pub interfaces: Vec<Interface>,
    /// The user-data's commands run once for each instance-id.
    pub runs_commands: bool,
    /// The uptimes at which the final stage begins and ends.
    pub begins: Duration,
    pub ends: Option<Duration>,
    outcome: Outcome,
    wants_sentinel: bool,
}

impl Run {
    pub fn new(boot: &Boot, script: &Script, has_run: impl Fn(&str) -> bool) -> Self {
        let meta_data = boot.seed_yaml("meta-data");
        let text = |key: &str| meta_data[key].as_str().map(String::from);
        let fallback_id = if boot.seed.is_some() { "nocloud" } else { "iid-datasource-none" };
        let instance_id = text("instance-id").unwrap_or_else(|| fallback_id.into());
        let user_data = boot.user_data();
        // Proxmox's own drive has user-data too, and no commands in it.
        let is_users_seed = boot.seed.as_ref().is_some_and(|seed| !seed.iso.is_empty());
        let runs_commands = is_users_seed && !has_run(&instance_id);
        Self {
            hostname: text("local-hostname")
                .or_else(|| text("hostname"))
                .unwrap_or_else(|| "localhost".into()),
            instance_id,
            interfaces: network::interfaces(boot),
            runs_commands,
            begins: script.boot_delay,
            ends: match script.outcome {
                _ if !runs_commands => Some(script.boot_delay),
                Outcome::Hangs => None,
                _ => Some(script.boot_delay + script.bootstrap_delay),
            },
            outcome: script.outcome,
            wants_sentinel: match script.outcome {
                Outcome::NoCloudInit { sentinel } => sentinel,
                _ => user_data.contains(SENTINEL),
            },
            boot: boot.clone(),
        }
    }

    pub fn joins(&self) -> bool {
        self.runs_commands && matches!(self.outcome, Outcome::Success | Outcome::NoCloudInit { .. })
    }

    pub fn has_cloud_init(&self) -> bool {
        !matches!(self.outcome, Outcome::NoCloudInit { .. })
    }

    fn ended(&self, uptime: Duration) -> Option<Duration> {
        self.ends.filter(|ends| uptime >= *ends)
    }

    fn errors(&self, uptime: Duration) -> Vec<&'static str> {
        let failed =
            self.runs_commands && self.outcome == Outcome::KubeadmFails && self.ended(uptime).is_some();
        Vec::from_iter(failed.then_some(SCRIPTS_FAILED))
    }

    fn warning(&self, uptime: Duration) -> Option<&'static str> {
        let fell_back = self.boot.seed.is_none().then_some(FALLBACK_WARNING);
        self.errors(uptime).first().map(|_| SCRIPTS_WARNING).or(fell_back)
    }

    fn datasource(&self) -> &'static str {
        if self.boot.seed.is_some() { "DataSourceNoCloud [seed=/dev/sr0]" } else { "DataSourceNone" }
    }

    fn clock(&self, uptime: Duration, format: &str) -> String {
        let time = jiff::Timestamp::from_second(self.boot.unix_time + uptime.as_secs().cast_signed());
        time.unwrap_or_default().strftime(format).to_string()
    }

    fn date(&self, uptime: Duration) -> String {
        self.clock(uptime, "%a, %d %b %Y %H:%M:%S +0000")
    }

    /// The name in status.json, the name in the log, and the uptime at the start.
    fn stages(&self) -> [(&'static str, &'static str, Duration); 4] {
        [
            ("init-local", "init-local", self.begins / 2),
            ("init", "init", self.begins * 3 / 4),
            ("modules-config", "modules:config", self.begins),
            ("modules-final", "modules:final", self.begins),
        ]
    }

    /// Any but the logs, which span boots.
    pub fn file(&self, path: &str, uptime: Duration) -> Option<String> {
        let ended = self.ended(uptime);
        match path {
            "/etc/hostname" => Some(format!("{}\n", self.hostname)),
            "/proc/uptime" => Some(format!("{:.2} 0.00\n", uptime.as_secs_f64())),
            "/proc/sys/kernel/random/boot_id" => Some(format!(
                "{}\n",
                uuid::Uuid::from_u64_pair(self.boot.incarnation, self.boot.number.into())
            )),
            "/sys/class/dmi/id/product_uuid" => Some(format!("{}\n", self.boot.uuid)),
            SENTINEL => ended.filter(|_| self.joins() && self.wants_sentinel).map(|_| "success\n".into()),
            _ if !self.has_cloud_init() => None,
            "/run/cloud-init/enabled" => Some(String::new()),
            "/run/cloud-init/status.json" | "/var/lib/cloud/data/status.json" => {
                Some(format!("{:#}\n", json!({"v1": self.status(uptime)})))
            }
            "/run/cloud-init/result.json" | "/var/lib/cloud/data/result.json" => ended.map(|_| {
                format!(
                    "{:#}\n",
                    json!({"v1": {"datasource": self.datasource(), "errors": self.errors(uptime)}})
                )
            }),
            "/run/cloud-init/.instance-id"
            | "/var/lib/cloud/data/instance-id"
            | "/var/lib/cloud/data/previous-instance-id" => Some(format!("{}\n", self.instance_id)),
            "/var/lib/cloud/instance/boot-finished" => {
                ended.map(|at| format!("{:.2} - {} - v. {VERSION}\n", at.as_secs_f64(), self.date(at)))
            }
            "/run/cluster-api/placeholder" => (self.runs_commands && self.boot.user_data().contains(path))
                .then(|| "Creates the directory for the sentinel.".into()),
            _ => None,
        }
    }

    /// The mark that the user-data's commands were started.
    pub fn semaphore(&self) -> String {
        format!("158: {}.0\n", self.clock(self.begins, "%s"))
    }

    fn status(&self, uptime: Duration) -> Value {
        let ended = self.ended(uptime);
        let mut status =
            json!({"datasource": self.datasource(), "stage": ended.is_none().then_some("modules-final")});
        for (stage, _, start) in self.stages() {
            let start = start.as_secs_f64();
            status[stage] =
                json!({"errors": [], "recoverable_errors": {}, "start": start, "finished": start});
        }
        let last = &mut status["modules-final"];
        last["finished"] = ended.map(|at| at.as_secs_f64()).into();
        last["errors"] = self.errors(uptime).into();
        if let Some(warning) = self.warning(uptime) {
            last["recoverable_errors"] = json!({"WARNING": [warning]});
        }
        status
    }

    /// `cloud-init status`.
    pub fn status_command(&self, uptime: Duration, as_json: bool) -> ExecResult {
        let errors = self.errors(uptime);
        let (word, exit_code) = match self.ended(uptime) {
            None => ("running", 0),
            Some(_) if !errors.is_empty() => ("error", 1),
            Some(_) => ("done", if self.warning(uptime).is_some() { 2 } else { 0 }),
        };
        let mut status = self.status(uptime);
        status["status"] = word.into();
        status["errors"] = errors.into();
        status["detail"] = self.datasource().into();
        let stdout = if as_json { format!("{status:#}\n") } else { format!("status: {word}\n") };
        ExecResult { exit_code, stdout, stderr: String::new() }
    }

    /// This boot's part of cloud-init.log, less the debugging lines.
    pub fn log(&self, uptime: Duration) -> Vec<String> {
        let line = |warning| {
            let at = self.clock(self.ends.unwrap_or_default(), "%Y-%m-%d %H:%M:%S");
            let module = if warning == SCRIPTS_WARNING { "cc_scripts_user" } else { "cc_final_message" };
            format!("{at},000 - {module}.py[WARNING]: {warning}")
        };
        Vec::from_iter(self.warning(uptime).map(line))
    }

    /// This boot's part of cloud-init-output.log.
    pub fn output(&self, uptime: Duration) -> Vec<String> {
        let mut lines = Vec::new();
        for (_, stage, start) in self.stages().into_iter().filter(|(_, _, start)| *start <= uptime) {
            let (date, up) = (self.date(start), start.as_secs_f64());
            lines.push(format!("Cloud-init v. {VERSION} running '{stage}' at {date}. Up {up:.2} seconds."));
        }
        if self.runs_commands && uptime >= self.begins {
            lines.push("[preflight] Running pre-flight checks".into());
        }
        let Some(end) = self.ended(uptime) else { return lines };
        if self.runs_commands {
            lines.extend(self.commands_output());
        }
        lines.extend(self.log(uptime));
        let (date, datasource, up) = (self.date(end), self.datasource(), end.as_secs_f64());
        lines.push(format!(
            "Cloud-init v. {VERSION} finished at {date}. Datasource {datasource}.  Up {up:.2} seconds"
        ));
        lines
    }

    fn commands_output(&self) -> Vec<String> {
        if self.joins() {
            return vec![
                "[kubelet-start] Starting the kubelet".into(),
                "This node has joined the cluster:".into(),
            ];
        }
        let mut lines = vec![
            format!("\t[WARNING Hostname]: hostname \"{}\" could not be reached", self.hostname),
            "[preflight] Some fatal errors occurred:".into(),
            format!("\t{KUBEADM_ERROR}"),
            "error: error execution phase preflight: preflight checks failed".into(),
            "To see the stack trace of this error execute with --v=5 or higher".into(),
        ];
        lines.extend((self.outcome == Outcome::KubeadmFailureMasked).then(|| "post command done".into()));
        lines
    }
}
