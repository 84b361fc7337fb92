//! Any VM, ours or not, read through its guest agent.

use std::io::Read;
use std::path::Path;

use super::{Error, Patient};
use crate::api::report::{Cause, Report, Verdict};
use crate::bootstrap::{self, Agent, Depth, Evidence, Format, GuestError, Payload, Subject, Witness};
use crate::proxmox::{Client, Credentials, ErrorKind, VmRef, VmRow, Vmid};
use crate::vm::ownership::Marker;

pub(super) struct Vm {
    client: Client,
    at: VmRef,
    name: Option<String>,
    payload: Payload,
    witness: Witness,
}

impl Vm {
    pub async fn find(vmid: u32, user_data: Option<&Path>) -> Result<Self, Error> {
        let payload = match user_data {
            Some(path) => {
                read_user_data(path).map_err(|error| format!("--user-data {}: {error}", path.display()))?
            }
            None => Payload::unknown(),
        };
        let client = Client::connect(Credentials::from_env()?)?;
        let row = locate(&client, Vmid(vmid)).await?;
        Ok(Self { client, at: row.at, name: row.name, payload, witness: Witness::default() })
    }

    async fn is_running(&mut self) -> Result<bool, Error> {
        match self.client.is_running(&self.at).await {
            Err(error) if error.kind == ErrorKind::NotOnHost => {
                self.at = locate(&self.client, self.at.vmid).await?.at;
                Ok(self.client.is_running(&self.at).await?)
            }
            answer => Ok(answer?),
        }
    }
}

impl Patient for Vm {
    fn title(&self) -> String {
        self.name.as_ref().map_or_else(|| self.at.to_string(), |name| format!("{} ({name})", self.at))
    }

    async fn examine(&mut self, overdue: bool) -> Result<Report, Error> {
        let running = self.is_running().await?;
        let config = self.client.config(&self.at).await?;
        let VmRef { host, vmid } = &self.at;
        if !running {
            let hint = format!("Start it, then look again: `qm start {vmid}` on {host}.");
            return Ok(unreadable("the VM is stopped, and only a running guest can be read", hint));
        }
        if !config.has_agent() {
            let hint =
                format!("Run `qm set {vmid} --agent 1` on {host}, then shut the VM down and start it again.");
            return Ok(unreadable("the VM has no guest agent configured", hint));
        }
        // Only our own VMs are known to have an instance-id that no other had.
        let instance_id = Marker::of(*vmid, &config).map(|marker| marker.uuid.to_string());
        let agent = Agent::new(&self.client, &self.at);
        let mut silence = None;
        if self.payload.format() == Format::Unknown {
            match Payload::from_guest(&agent).await {
                Ok(payload) => self.payload = payload,
                Err(error @ GuestError::Silent(_)) => silence = Some(error),
                // Any other obstacle is met again, and reported, by the look itself.
                Err(_) => {}
            }
        }
        let subject = Subject {
            payload: &self.payload,
            witness: &self.witness,
            instance_id: instance_id.as_deref(),
            node_joined: false,
            overdue,
            running_for: None,
        };
        let evidence = match silence {
            Some(error) => Evidence::unreachable(error),
            None => bootstrap::gather(&agent, &subject, Depth::Thorough).await,
        };
        if let Some(outage) = agent.outage() {
            return Err(outage.clone().into());
        }
        let judgement = bootstrap::judge(&evidence, &subject);
        self.witness = judgement.witness;
        match judgement.report.cause {
            Some(Cause::AgentForbidden) => Err(judgement.report.message.into()),
            _ => Ok(judgement.report),
        }
    }
}

fn unreadable(message: &str, hint: String) -> Report {
    Report {
        verdict: Verdict::Unknown,
        cause: Some(Cause::AgentUnreachable),
        message: message.into(),
        hint: Some(hint),
        ..Report::default()
    }
}

async fn locate(client: &Client, vmid: Vmid) -> Result<VmRow, Error> {
    // The version makes the mend for a missing privilege exact.
    let (_, mut inventory) = tokio::try_join!(client.version(), client.inventory())?;
    match inventory.vms.remove(&vmid) {
        None => {
            Err(format!("there is no VM {vmid}, or the token {} lacks VM.Audit on it", client.token()).into())
        }
        Some(row) if row.is_container => {
            Err(format!("{vmid} is a container; only a QEMU VM has a guest agent to ask").into())
        }
        Some(row) if row.is_template => {
            Err(format!("VM {vmid} is a template, which never runs; give the VMID of a clone").into())
        }
        Some(row) => Ok(row),
    }
}

fn read_user_data(path: &Path) -> Result<Payload, Error> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path)?)
    };
    let mut bytes = Vec::new();
    source.take(bootstrap::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > bootstrap::MAX_BYTES {
        return Err(format!("larger than {} MiB, so not user-data", bootstrap::MAX_BYTES >> 20).into());
    }
    if bytes.trim_ascii().is_empty() {
        eprintln!("capve: --user-data {} is empty, so the guest's own copy is used", path.display());
        return Ok(Payload::unknown());
    }
    Ok(Payload::new(&bytes))
}
