//! Answering the planner's queries. Nothing here changes anything in Proxmox.

use std::time::Duration;

use secrecy::ExposeSecret;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Goal, Pass, Record, Site,
    memory::Knock,
    observed::{Observed, Visit},
    ownership::{Ownership, Sighting, Vm, ownership},
    placement::Devices,
    record::Boot,
    step::{GuestQuery, Query},
    time::between,
};
use crate::{
    bootstrap::{self, Agent, Depth, Evidence, Judgement, Payload, Subject},
    proxmox::{Error, ErrorKind, GuestInterface, Result, TaskState, VmRef},
};

impl Pass<'_> {
    pub(super) async fn observe(&mut self, query: Query, seen: &mut Observed) -> Result<()> {
        let (site, client) = (self.site, &self.site.client);
        match query {
            Query::Inventory => seen.inventory = Some(site.inventory().await?),
            Query::Templates(candidates) => seen.templates = Some(site.configs(&candidates).await?),
            Query::Devices(mappings) => seen.devices = Some(site.devices(&mappings).await?),
            Query::Suspects(suspects) => seen.suspects = Some(site.live_configs(&suspects).await?),
            Query::Source(template) => seen.source = Some(site.reread(&template).await?),
            Query::HasImage(host, image) => {
                seen.has_image =
                    Some(client.volumes(&host, image.storage(), "import").await?.contains(&image));
            }
            Query::IsFree(vmid) => seen.is_free = Some(client.is_free(vmid).await?),
            Query::Vm(at) => {
                let sighting = site.find(&at).await?;
                if !matches!(&sighting, Sighting::Vm(vm) if vm.at == at) {
                    // The search may have read a newer inventory.
                    seen.inventory = None;
                    self.memory.pace.verified_at = Some(self.now());
                }
                seen.vm = Some((self.now(), sighting));
            }
            Query::IsRunning(vm) => {
                seen.is_running = Some(client.is_running(&vm).await?);
                self.memory.pace.verified_at = Some(self.now());
            }
            Query::Task { task, in_company: true } if site.lists_as_running(&task).await => {
                seen.task = Some(Ok(TaskState::Running));
            }
            Query::Task { task, .. } => match client.task(&task).await {
                Err(error) if !matches!(error.kind, ErrorKind::HostUnreachable | ErrorKind::Forbidden) => {
                    return Err(error);
                }
                state => seen.task = Some(state),
            },
            Query::Guest(query) => seen.visit = Some(self.visit(&query).await?),
        }
        Ok(())
    }

    async fn visit(&mut self, query: &GuestQuery) -> Result<Visit> {
        let has_node = matches!(self.goal, Goal::Exist(desired, _) if desired.has_node());
        let pace = &self.memory.pace;
        // A guest whose Node has just appeared is up, and need not queue behind silent ones.
        let is_up = pace.heard || (has_node && !pace.visited_with_node);
        let reply = if !is_up {
            let Some(reply) = self.knock(&query.vm) else { return Ok(Visit::default()) };
            Some(reply)
        } else if query.addresses {
            Some(self.site.client.guest_interfaces(&query.vm, true).await)
        } else {
            None
        };
        let (interfaces, silence) = match reply {
            Some(Err(error)) if error.is_outage() => return Err(error),
            Some(Err(error)) if matches!(error.kind, ErrorKind::AgentSilent | ErrorKind::NotOnHost) => {
                (None, Some(error))
            }
            // A refusal is an answer too, and files may be readable all the same.
            reply => (reply.and_then(Result::ok), None),
        };
        self.memory.knock = None;
        self.memory.pace.heard = silence.is_none();
        let judgement = match (query.depth, self.record.boot()) {
            (Some(depth), Some(boot)) => {
                let (judgement, answered) = self.judge(query, depth, boot, has_node, silence).await?;
                self.memory.pace.heard = answered;
                Some(judgement)
            }
            _ => None,
        };
        let (now, pace) = (self.now(), &mut self.memory.pace);
        (pace.visited_at, pace.visited_with_node) = (Some(now), has_node);
        if query.depth == Some(Depth::Thorough) || !pace.heard {
            pace.thorough_at = Some(now);
        }
        Ok(Visit { interfaces, judgement, overdue: query.overdue })
    }

    /// The judgement, and whether the agent answered.
    async fn judge(
        &self,
        query: &GuestQuery,
        depth: Depth,
        boot: &Boot,
        has_node: bool,
        silence: Option<Error>,
    ) -> Result<(Judgement, bool)> {
        let data = match self.goal {
            Goal::Exist(_, supplies) => supplies.data.as_ref().ok(),
            Goal::Gone => None,
        };
        let payload = data.map_or_else(Payload::unknown, |data| Payload::new(data.expose_secret()));
        let instance_id = self.record.uuid.to_string();
        let subject = Subject {
            payload: &payload,
            instance_id: Some(&instance_id),
            witness: &boot.witness,
            node_joined: has_node,
            overdue: query.overdue,
            // Counted from the placement, since a start whose answer was lost is noticed late.
            running_for: self.record.vm.as_ref().map(|vm| between(vm.placed_at, self.now())),
        };
        let agent = Agent::new(&self.site.client, &query.vm);
        let evidence = match silence {
            Some(error) => Evidence::unreachable(error.into()),
            None => bootstrap::gather(&agent, &subject, depth).await,
        };
        match agent.outage() {
            Some(error) => Err(error.clone()),
            None => Ok((bootstrap::judge(&evidence, &subject), evidence.answered())),
        }
    }

    /// The reply to a first call to the guest, which this starts if none is under way.
    fn knock(&mut self, vm: &VmRef) -> Option<Result<Vec<GuestInterface>>> {
        match self.memory.knock.as_mut().map(|knock| knock.answer.try_recv()) {
            Some(Ok(reply)) => return Some(reply),
            Some(Err(TryRecvError::Empty)) => return None,
            Some(Err(TryRecvError::Closed)) | None => {}
        }
        let (sender, answer) = oneshot::channel();
        let (site, vm, owner) = (self.site.clone(), vm.clone(), self.record.owner.clone());
        let task = tokio::spawn(async move {
            if sender.send(site.client.guest_interfaces(&vm, false).await).is_ok() {
                (site.environment.wake)(&owner);
            }
        });
        self.memory.knock = Some(Knock { answer, _task: AbortOnDropHandle::new(task) });
        None
    }
}

impl Site {
    /// Where the record's VM is, if a live read proves it ours.
    pub async fn prove(&self, record: &Record) -> Result<VmRef> {
        let missing = || Error::new(ErrorKind::NotOnHost, "the VM cannot be found");
        let attempt = record.vm.as_ref().ok_or_else(missing)?;
        match ownership(record, attempt, &self.find(&attempt.at).await?) {
            Ownership::Ours(vm, _) => Ok(vm.at.clone()),
            Ownership::Undetermined(state) => Err(Error::new(ErrorKind::NotOnHost, state.detail)),
            Ownership::Absent | Ownership::Foreign => Err(missing()),
        }
    }

    /// What has the VMID now, on whichever host. "No such VM" only ever means "not on this host".
    async fn find(&self, at: &VmRef) -> Result<Sighting> {
        let miss = match self.config_at(at).await? {
            Ok(vm) => return Ok(Sighting::Vm(vm)),
            Err(miss) => miss,
        };
        let unread = |at: &VmRef, miss: Error| match miss.kind {
            ErrorKind::HostUnreachable => Sighting::HostDown(at.host.clone()),
            _ => Sighting::Hidden(miss),
        };
        if self.client.is_free(at.vmid).await? {
            // A host that is cut off answers from an old view, so it takes the VM's own host or a majority.
            let is_proof =
                miss.kind == ErrorKind::NotOnHost || self.inventory().await?.inventory.has_majority();
            return Ok(if is_proof { Sighting::Free } else { unread(at, miss) });
        }
        let snapshot = self.inventory_within(Duration::ZERO).await?;
        Ok(match snapshot.inventory.vms.get(&at.vmid) {
            Some(row) if row.is_container => Sighting::Container,
            Some(row) if row.at != *at => {
                self.config_at(&row.at).await?.map_or_else(|miss| unread(&row.at, miss), Sighting::Vm)
            }
            _ => unread(at, miss),
        })
    }

    /// The inner error is one that a VM which is elsewhere, or nowhere, would give.
    async fn config_at(&self, at: &VmRef) -> Result<Result<Vm>> {
        match self.client.config(at).await {
            Err(error)
                if !matches!(
                    error.kind,
                    ErrorKind::NotOnHost | ErrorKind::Forbidden | ErrorKind::HostUnreachable
                ) =>
            {
                Err(error)
            }
            reply => Ok(reply.map(|config| Vm { at: at.clone(), config })),
        }
    }

    /// The configs of those of `vms` that still exist.
    pub async fn live_configs(&self, vms: &[VmRef]) -> Result<Vec<Vm>> {
        let mut found = Vec::new();
        for at in vms {
            match self.find(at).await? {
                Sighting::Vm(vm) => found.push(vm),
                Sighting::Free | Sighting::Container => {}
                Sighting::Hidden(error) => return Err(error),
                Sighting::HostDown(host) => {
                    return Err(Error::new(
                        ErrorKind::HostUnreachable,
                        format!("host {host} does not answer"),
                    ));
                }
            }
        }
        Ok(found)
    }

    /// The PCI mappings, and the VMs that may hold a device of the `wanted` ones.
    pub async fn devices(&self, wanted: &[String]) -> Result<Devices> {
        let (mappings, snapshot) = (self.client.pci_mappings().await?, self.inventory().await?);
        let has_device = |at: &VmRef| {
            mappings
                .iter()
                .any(|mapping| wanted.contains(&mapping.id) && mapping.devices.contains_key(&at.host))
        };
        let running =
            snapshot.inventory.vms.values().filter(|row| !row.is_container && row.running == Some(true));
        let holders: Vec<_> = running.map(|row| row.at.clone()).filter(has_device).collect();
        Ok(Devices { holders: self.configs(&holders).await?, mappings })
    }
}
