//! A guest that follows a [`Script`].

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::cloud_init::Run;
use super::network::{self, Interface};
use super::qga::{Qga, System};
use super::{Agent, Boot, Exec, ExecResult, Guest, Joined, Script};
use crate::sim::{detach, pass};

pub(super) struct Scripted {
    script: Script,
    disk: Mutex<Disk>,
    qga: Qga,
    this: Weak<Self>,
}

#[derive(Default)]
struct Disk {
    /// Earlier boots, and how long each lasted.
    past: Vec<(Arc<Run>, Duration)>,
    current: Option<(Arc<Run>, Instant)>,
    written: BTreeMap<String, Vec<u8>>,
    joined: bool,
}

impl Scripted {
    pub fn new(script: Script) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            script,
            disk: Mutex::default(),
            qga: Qga::default(),
            this: this.clone(),
        })
    }

    /// Calls the hooks, unless the power went first.
    fn finish(&self, run: &Arc<Run>) {
        let mut disk = self.disk.lock();
        if !disk.current.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, run)) {
            return;
        }
        let joins_now = run.joins() && !std::mem::replace(&mut disk.joined, true);
        drop(disk);
        let (boot, hooks) = (&run.boot, &self.script.hooks);
        if let Some(hook) = &hooks.finished {
            hook(boot);
        }
        if let Some(hook) = hooks.joined.as_ref().filter(|_| joins_now) {
            hook(&Joined {
                vmid: boot.vmid,
                name: run.hostname.clone(),
                uuid: boot.uuid.clone(),
                host: boot.host.clone(),
                user_data: boot.user_data(),
                meta_data: boot.seed_text("meta-data"),
                addresses: run.interfaces.iter().flat_map(|nic| &nic.addresses).map(|(ip, _)| *ip).collect(),
            });
        }
    }
}

impl Guest for Scripted {
    fn power_on(&self, boot: &Boot) {
        let mut disk = self.disk.lock();
        let has_run =
            |id: &str| disk.past.iter().any(|(run, lasted)| run.instance_id == id && *lasted >= run.begins);
        let run = Arc::new(Run::new(boot, &self.script, has_run));
        disk.current = Some((run.clone(), Instant::now()));
        drop(disk);

        let has_hooks = self.script.hooks.joined.is_some() || self.script.hooks.finished.is_some();
        if let Some(ends) = run.ends.filter(|_| run.runs_commands && has_hooks) {
            let this = self.this.clone();
            drop(detach(async move {
                pass(ends).await;
                this.upgrade().inspect(|guest| guest.finish(&run));
            }));
        }
    }

    fn power_off(&self) {
        self.qga.restart();
        let mut disk = self.disk.lock();
        let ended = disk.current.take().map(|(run, since)| (run, since.elapsed()));
        disk.past.extend(ended);
        disk.written.retain(|path, _| !path.starts_with("/run/"));
    }

    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>> {
        Box::pin(async move {
            let (run, since) = self.disk.lock().current.clone()?;
            let uptime = since.elapsed();
            let is_up = self.script.agent != Agent::Absent && uptime >= run.begins;
            is_up.then(|| self.qga.answer(&Moment { guest: self, run, uptime }, &request))
        })
    }

    fn obeys_shutdown(&self) -> bool {
        !self.script.ignores_shutdown
    }
}

struct Moment<'a> {
    guest: &'a Scripted,
    run: Arc<Run>,
    uptime: Duration,
}

impl Moment<'_> {
    fn file(&self, path: &str) -> Option<Vec<u8>> {
        let disk = self.guest.disk.lock();
        if let Some(written) = disk.written.get(path) {
            return Some(written.clone());
        }
        let boots = disk.past.iter().map(|(run, lasted)| (run, *lasted)).chain([(&self.run, self.uptime)]);
        let log = |part: fn(&Run, Duration) -> Vec<String>| {
            boots.clone().flat_map(|(run, uptime)| part(run, uptime)).map(|line| line + "\n").collect()
        };
        let text = match path {
            _ if self.guest.script.files.contains_key(path) => self.guest.script.files.get(path).cloned(),
            _ if !self.run.has_cloud_init() => self.run.file(path, self.uptime),
            "/var/log/cloud-init-output.log" => Some(log(Run::output)),
            "/var/log/cloud-init.log" => Some(log(Run::log)),
            "/var/lib/cloud/instance/sem/config_scripts_user" => (boots.clone())
                .find(|(run, lasted)| run.instance_id == self.run.instance_id && *lasted >= run.begins)
                .map(|(run, _)| run.semaphore()),
            _ => self.run.file(path, self.uptime),
        };
        text.map(String::into_bytes)
    }

    fn built_in(&self, command: &[String]) -> Option<ExecResult> {
        let words: Vec<&str> = command.iter().map(String::as_str).collect();
        let (program, arguments) = words.split_first()?;
        match (program.rsplit('/').next()?, arguments) {
            ("true", _) => Some(ExecResult::default()),
            ("cat", [path]) => Some(match self.file(path) {
                Some(bytes) => {
                    ExecResult { stdout: String::from_utf8_lossy(&bytes).into(), ..ExecResult::default() }
                }
                None => ExecResult {
                    exit_code: 1,
                    stdout: String::new(),
                    stderr: format!("cat: {path}: No such file or directory\n"),
                },
            }),
            ("cloud-init", ["status", options @ ..]) if self.run.has_cloud_init() => Some(
                self.run.status_command(self.uptime, options.iter().any(|option| option.ends_with("json"))),
            ),
            _ => None,
        }
    }

    fn interfaces(&self) -> Vec<Interface> {
        let mut interfaces = self.run.interfaces.clone();
        for (name, cidr) in &self.guest.script.extra_addresses {
            let addresses = Vec::from_iter(network::parse_cidr(cidr));
            match interfaces.iter_mut().find(|interface| interface.name == *name) {
                Some(interface) => interface.addresses.extend(addresses),
                None => interfaces.push(Interface {
                    name: name.clone(),
                    mac: "02:00:00:00:00:01".into(),
                    addresses,
                }),
            }
        }
        interfaces
    }
}

impl System for Moment<'_> {
    fn is_blocked(&self) -> bool {
        self.guest.script.agent == Agent::Blocked
    }

    fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Value> {
        Ok(self.file(path))
    }

    fn write(&self, path: &str, content: Vec<u8>) {
        self.guest.disk.lock().written.insert(path.into(), content.clone());
        if let Some(hook) = &self.guest.script.hooks.file_write {
            hook(&self.run.boot, path, &content);
        }
    }

    fn exec(&self, command: Vec<String>, input: Vec<u8>) -> Result<Option<ExecResult>, Value> {
        let files = self.guest.disk.lock().written.clone();
        let exec = Exec { vmid: self.run.boot.vmid, command, input, files };
        let scripted = self.guest.script.hooks.exec.as_ref().and_then(|hook| hook(&exec));
        Ok(scripted.or_else(|| self.built_in(&exec.command)))
    }

    fn query(&self, command: &str) -> Option<Value> {
        match command {
            "guest-network-get-interfaces" => Some(network::report(&self.interfaces())),
            "guest-get-host-name" => Some(json!({"host-name": self.run.hostname})),
            "guest-get-osinfo" if !self.run.has_cloud_init() => {
                Some(json!({"id": "linux", "name": "Linux", "pretty-name": "Linux", "machine": "x86_64"}))
            }
            _ => None,
        }
    }
}
