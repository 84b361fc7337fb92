//! One builder VM: booting it as the controller boots a machine, and removing whatever is left of it.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Baker, Failure, Job, Outcome, catalog::BUILDER_PREFIX, plan::BUILDER_MEMORY};
use crate::{
    api::{
        PveClusterSpec, PveMachineSpec, Reason, State,
        hardware::{Memory, RootDisk},
        machine::{BootstrapCheck, Settings},
        network::Interface,
        report::{Cause, Verdict},
        source,
        units::{Size, show_size},
    },
    blueprint::Source,
    proxmox::{Host, VmRef},
    vm::{
        BootInputs, Desired, Goal, Node, PollState, Record, RecordStore, Rest, pass::Pass, record::Discard,
        spec::desired::Identity, status::Situation,
    },
};

/// A clone's disk can only grow, so this is as small as an image with Kubernetes allows.
const DISK: &str = "8Gi";
/// How long trouble that may pass by itself is waited out, while baking and while cleaning up.
const PATIENCE: Duration = Duration::from_secs(60);
/// A task that fails each time it is tried is no lasting trouble, since each try is progress.
const CLEAN_UP_DEADLINE: Duration = Duration::from_secs(5 * 60);
const LONGEST_REST: Duration = Duration::from_secs(5);

pub(super) struct Builder<'a> {
    pub baker: &'a Baker,
    pub job: &'a Job<'a>,
    /// The name of the template that it is to become.
    pub name: &'a str,
    pub host: &'a Host,
    pub cancel: &'a CancellationToken,
    pub record: Record,
    poll_state: PollState,
    wakes: watch::Receiver<()>,
    in_trouble_since: Option<Instant>,
    last_said: String,
}

/// A builder lives no longer than the process, so its record is stored nowhere.
struct NoStore;

impl RecordStore for NoStore {
    type Error = Infallible;

    async fn save(&mut self, _: &Record) -> Result<(), Infallible> {
        Ok(())
    }
}

impl<'a> Builder<'a> {
    pub fn new(
        baker: &'a Baker,
        job: &'a Job<'a>,
        name: &'a str,
        host: &'a Host,
        cancel: &'a CancellationToken,
    ) -> Self {
        let uuid = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
        let owner = format!("bake/{BUILDER_PREFIX}{}", hex::encode(&uuid.as_bytes()[..4]));
        Self {
            baker,
            job,
            name,
            host,
            cancel,
            record: Record::new(owner, uuid),
            poll_state: PollState::default(),
            wakes: baker.wakes.clone(),
            in_trouble_since: None,
            last_said: String::new(),
        }
    }

    pub async fn run(mut self) -> Outcome {
        let template = self.bake().await;
        Outcome { host: self.host.clone(), template, leftover: self.clean_up().await.err() }
    }

    async fn bake(&mut self) -> Result<VmRef, Failure> {
        self.boot().await?;
        self.say("sealing the guest");
        self.cancel.run_until_cancelled(self.await_seal()).await.ok_or(Failure::Cancelled)??;
        self.say("making a template of the VM");
        self.convert().await
    }

    /// Makes the VM, and follows it until its guest has run the data.
    async fn boot(&mut self) -> Result<(), Failure> {
        let desired = self.desired().map_err(Failure::Proxmox)?;
        let inputs = BootInputs {
            data: Ok(self.job.cluster.bake_data().into_bytes().into()),
            leases: Ok(Vec::from_iter(self.job.address.clone())),
        };
        while !self.cancel.is_cancelled() {
            let Some(rest) = self.pass(Goal::Exist(&desired, &inputs)).await else { continue };
            let (record, check, now) = (&self.record, desired.check, Timestamp::now());
            let situation =
                Situation { record, desired: Some(&desired), check, rest: &rest, deleting: false, now };
            let (state, has_failed) = (situation.ready(), situation.failure().is_some());
            match record.boot().and_then(|boot| boot.report.clone()) {
                Some(report) if report.verdict == Verdict::Succeeded => return Ok(()),
                // No Node will come to speak for a guest that may not be asked.
                Some(report)
                    if has_failed
                        || matches!(report.cause, Some(Cause::AgentForbidden | Cause::AgentBlocked)) =>
                {
                    return Err(Failure::Guest(state, Box::new(report)));
                }
                _ => {}
            }
            if has_failed || self.is_stuck(&state) {
                let is_unplaced = self.record.vm.is_none() && self.record.failures.is_none();
                let is_refusal =
                    matches!(state.reason, Reason::WaitingForCapacity | Reason::InvalidConfiguration);
                return Err(if is_unplaced && is_refusal {
                    Failure::Refused(state)
                } else {
                    Failure::Proxmox(state)
                });
            }
            self.say(&state.detail);
            let cancel = self.cancel;
            cancel.run_until_cancelled(self.rest(&rest)).await;
        }
        Err(Failure::Cancelled)
    }

    /// Removes the seed, and the VM unless it has become a template.
    async fn clean_up(&mut self) -> Result<(), State> {
        let Some(attempt) = &mut self.record.vm else { return Ok(()) };
        // Nothing in the VM is worth waiting for: a copy is aborted, and the guest is not asked to shut down.
        attempt.discard = Some(Discard::Failed("the bake has ended".into()));
        attempt.failed_shutdowns = u8::MAX;
        (self.in_trouble_since, self.poll_state.pace.retry) = (None, None);
        let began = Instant::now();
        while let Some(rest) = self.pass(Goal::Gone).await {
            let state = rest.state.clone().unwrap_or(Reason::Deleting.into());
            if self.has_trouble_lasted(&state)
                || (state.reason.is_trouble() && began.elapsed() >= CLEAN_UP_DEADLINE)
            {
                return Err(state);
            }
            self.say(&state.detail);
            self.rest(&rest).await;
        }
        Ok(())
    }

    async fn pass(&mut self, goal: Goal<'_>) -> Option<Rest> {
        let (datacenter, record, poll_state) =
            (&self.baker.datacenter, &mut self.record, &mut self.poll_state);
        let Ok(outcome) = Pass { datacenter, goal, record, poll_state }.run(&mut NoStore).await;
        outcome.warnings.iter().for_each(|warning| self.say(warning));
        outcome.rest
    }

    async fn rest(&mut self, rest: &Rest) {
        let pause = rest.wake_in.map_or(LONGEST_REST, |pause| pause.min(LONGEST_REST));
        timeout(pause, self.wakes.changed()).await.ok();
    }

    /// A controller would go on trying, but here a person is waiting.
    fn is_stuck(&mut self, state: &State) -> bool {
        use Reason::*;
        let may_pass = matches!(
            state.reason,
            ProxmoxUnreachable
                | ProxmoxError
                | HostUnreachable
                | WaitingForCapacity
                | VMLocked
                | VMOwnershipUnclear
        );
        self.has_trouble_lasted(state) || (state.reason.is_trouble() && !may_pass)
    }

    fn has_trouble_lasted(&mut self, state: &State) -> bool {
        self.in_trouble_since =
            state.reason.is_trouble().then(|| self.in_trouble_since.unwrap_or(Instant::now()));
        self.in_trouble_since.is_some_and(|since| since.elapsed() >= PATIENCE)
    }

    fn say(&mut self, step: &str) {
        if !step.is_empty() && step != self.last_said {
            (self.job.progress)(self.host, step);
            step.clone_into(&mut self.last_said);
        }
    }

    fn desired(&self) -> Result<Desired, State> {
        let (cluster, proxmox) = (self.job.cluster, &self.job.cluster.proxmox);
        let Source::Image { url, checksum } = cluster.source.clone() else {
            return Err(State::invalid("a template is baked from an image, and this cluster has --template"));
        };
        let name = |text: &Option<String>| text.as_deref().map(Into::into);
        let image = source::Image { url, checksum, format: None, storage: name(&proxmox.file_storage) };
        let interface = Interface {
            bridge: name(&cluster.network.bridge),
            vlan: cluster.network.vlan,
            ..Interface::default()
        };
        let machine = PveMachineSpec {
            source: source::Source { image: Some(image), template: None },
            settings: Settings {
                hosts: vec![self.host.as_str().into()],
                storage: name(&proxmox.storage),
                memory: Some(Memory { size: Some(Size(show_size(BUILDER_MEMORY))), minimum: None }),
                root_disk: Some(RootDisk { size: Some(Size(DISK.into())), ..RootDisk::default() }),
                interfaces: vec![interface],
                tags: vec![self.name.into()],
                bootstrap_check: Some(BootstrapCheck::Required),
                ..Settings::default()
            },
            provider_id: None,
        };
        let place = PveClusterSpec {
            resource_pool: proxmox.resource_pool.as_deref().map(Into::into),
            seed_storage: name(&proxmox.file_storage),
            nameservers: cluster
                .network
                .dns_servers
                .iter()
                .map(|ip| ip.to_string().as_str().into())
                .collect(),
            ..PveClusterSpec::default()
        };
        let name = self.record.owner.rsplit('/').next().unwrap_or_default().to_owned();
        let desired =
            Desired::new(Identity { name, node: Node::Never, ..Identity::default() }, &machine, &place)?;
        let timeout = self.job.timeout;
        Ok(Desired { is_temporary: true, create_timeout: timeout, bootstrap_timeout: timeout, ..desired })
    }
}
