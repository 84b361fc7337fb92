//! Answering the planner's queries. Nothing here changes anything in Proxmox.

use secrecy::ExposeSecret;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio_util::task::AbortOnDropHandle;

use super::{Pass, act::upload_route, poll_state::FirstContact};
use crate::{
    bootstrap::{self, Agent, Depth, Evidence, Judgement, Payload, Subject},
    datacenter::{Datacenter, Sighting},
    proxmox::{Error, ErrorKind, GuestInterface, Result, RunState, TaskState, VmRef},
    time::between,
    vm::{
        Goal, Record,
        ownership::{Ownership, ownership},
        plan::{GuestQuery, GuestReply, Observed, Query},
        record::Boot,
    },
};

impl Pass<'_> {
    pub(super) async fn observe(&mut self, query: Query, seen: &mut Observed) -> Result<()> {
        let (datacenter, client) = (self.datacenter, &self.datacenter.client);
        match query {
            Query::Inventory => seen.inventory = Some(datacenter.inventory().await?),
            Query::StorageFacts => seen.storage_facts = Some(datacenter.storage_facts().await?),
            Query::Bridges => {
                seen.bridges = Some(datacenter.bridges(&datacenter.inventory().await?.inventory).await)
            }
            Query::CpuModels => {
                seen.cpu_models = Some(datacenter.cpu_models(&datacenter.inventory().await?.inventory).await?)
            }
            Query::SecurityGroups => seen.security_groups = Some(client.security_groups().await?),
            Query::Firewall(vm, groups) => seen.firewall = Some(client.firewall(Some(&vm), &groups).await?),
            Query::Ha(vmid, name) => seen.ha = Some(client.ha_state(vmid, &name).await?),
            Query::MigrationError(vm) => seen.migration_error = Some(client.last_migration_error(&vm).await?),
            Query::Templates(candidates) => seen.templates = Some(datacenter.configs(&candidates).await?),
            Query::Devices(mappings) => seen.devices = Some(datacenter.devices(&mappings).await?),
            Query::Suspects(suspects) => {
                seen.suspects = self.poll_state.search.go_on(datacenter, self.record, &suspects).await?;
                seen.is_searching = seen.suspects.is_none();
            }
            Query::Source(template) => seen.source = Some(datacenter.reread(&template).await?),
            Query::HasImage(host, image) => {
                seen.has_image =
                    Some(client.volumes(&host, image.storage(), "import").await?.contains(&image));
            }
            Query::IsFree(vmid) => seen.is_free = Some(client.is_free(vmid).await?),
            Query::Vm(at) => {
                let sighting = datacenter.find(&at).await?;
                if !matches!(&sighting, Sighting::Vm(vm) if vm.at == at) {
                    // The search may have read a newer inventory.
                    seen.inventory = None;
                    self.poll_state.pace.verified_at = Some(self.now());
                }
                let attempt = self.record.vm.as_ref();
                if attempt
                    .is_some_and(|it| matches!(ownership(self.record, it, &sighting), Ownership::Ours(..)))
                {
                    self.poll_state.pace.proved = Some((self.record.uuid, at.vmid));
                }
                (seen.vm, seen.is_vm_inferred) = (Some((self.now(), sighting)), false);
            }
            Query::IsRunning(vm) => {
                let state = client.run_state(&vm).await?;
                seen.is_running = Some(state != RunState::Stopped);
                seen.halted = state.halted().map(str::to_owned);
                self.poll_state.pace.verified_at = Some(self.now());
            }
            Query::NeedsSsh(host, storage) => {
                seen.needs_ssh = Some(upload_route(datacenter, &host, &storage).await?.needs_ssh);
            }
            Query::SeedUser(search) => {
                seen.seed_user = Some((search.volume.clone(), datacenter.seed_user(&search).await?));
            }
            Query::Task { task, from_list: true } if datacenter.lists_as_running(&task).await => {
                seen.task = Some(Ok(TaskState::Running));
            }
            Query::Task { task, .. } => match client.task(&task).await {
                Err(error) if !matches!(error.kind, ErrorKind::HostUnreachable | ErrorKind::Forbidden) => {
                    return Err(error);
                }
                state => {
                    datacenter.reservations().has_slow_tasks |= state == Ok(TaskState::Running);
                    seen.task = Some(state);
                }
            },
            Query::Guest(query) => seen.guest_reply = Some(self.poll_guest(&query).await?),
        }
        Ok(())
    }

    async fn poll_guest(&mut self, query: &GuestQuery) -> Result<GuestReply> {
        let has_node = matches!(self.goal, Goal::Exist(desired, _) if desired.has_node());
        let pace = &self.poll_state.pace;
        // A guest whose Node has just appeared is up, and need not queue behind silent ones.
        let is_up = pace.heard || (has_node && !pace.polled_with_node);
        let reply = if !is_up {
            let Some(reply) = self.first_contact(&query.vm) else { return Ok(GuestReply::default()) };
            Some(reply)
        } else if query.addresses {
            Some(self.datacenter.client.guest_interfaces(&query.vm, true).await)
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
        self.poll_state.first_contact = None;
        self.poll_state.pace.heard = silence.is_none();
        let judgement = match (query.depth, self.record.boot()) {
            (Some(depth), Some(boot)) => {
                let (judgement, answered) = self.judge(query, depth, boot, has_node, silence).await?;
                self.poll_state.pace.heard = answered;
                Some(judgement)
            }
            _ => None,
        };
        let (now, pace) = (self.now(), &mut self.poll_state.pace);
        (pace.polled_at, pace.polled_with_node) = (Some(now), has_node);
        pace.is_address_due &= !query.addresses;
        if query.depth == Some(Depth::Thorough) || !pace.heard {
            pace.thorough_at = Some(now);
        }
        Ok(GuestReply { interfaces, judgement, overdue: query.overdue })
    }

    /// Gathers evidence from the guest. Gives the judgement of it, and whether the agent answered.
    async fn judge(
        &self,
        query: &GuestQuery,
        depth: Depth,
        boot: &Boot,
        has_node: bool,
        silence: Option<Error>,
    ) -> Result<(Judgement, bool)> {
        let data = match self.goal {
            Goal::Exist(_, inputs) => inputs.data.as_ref().ok(),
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
        let agent = Agent::new(&self.datacenter.client, &query.vm);
        let evidence = match silence {
            Some(error) => Evidence::unreachable(error.into()),
            None => bootstrap::gather(&agent, &subject, depth).await,
        };
        match agent.outage() {
            Some(error) => Err(error.clone()),
            None => Ok((bootstrap::judge(&evidence, &subject), evidence.answered())),
        }
    }

    /// The reply to the call that waits for a silent guest. If no such call is under way, this starts one.
    fn first_contact(&mut self, vm: &VmRef) -> Option<Result<Vec<GuestInterface>>> {
        match self.poll_state.first_contact.as_mut().map(|call| call.answer.try_recv()) {
            Some(Ok(reply)) => return Some(reply),
            Some(Err(TryRecvError::Empty)) => return None,
            Some(Err(TryRecvError::Closed)) | None => {}
        }
        let (sender, answer) = oneshot::channel();
        let (datacenter, vm, owner) = (self.datacenter.clone(), vm.clone(), self.record.owner.clone());
        let task = tokio::spawn(async move {
            if sender.send(datacenter.client.guest_interfaces(&vm, false).await).is_ok() {
                (datacenter.environment.wake)(&owner);
            }
        });
        self.poll_state.first_contact = Some(FirstContact { answer, _task: AbortOnDropHandle::new(task) });
        None
    }
}

impl Datacenter {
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
}
