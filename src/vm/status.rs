//! A machine's status, as a pure function of its record and of how the last pass ended.

use jiff::Timestamp;

use super::{
    Desired, Node, Record, Rest,
    plan::unlocking,
    record::{Attempt, Boot, Departure, FailedMigration, Pin, Presence, Progress},
};
use crate::api::{
    ABANDON_ANNOTATION, ConditionType, Initialization, PveMachineStatus, Reason, State,
    conditions::{Conditions, DrainReason, one_line},
    machine::{Address, AddressKind, BootstrapCheck, MachineFailure, VmStatus},
    report::{Cause, Report, Verdict},
    units::show_duration,
};
use crate::{proxmox::VmRef, time::after};

/// All that a machine's status is derived from.
pub struct Situation<'a> {
    pub record: &'a Record,
    /// `None` if the pass did not get that far, or the machine is being deleted.
    pub desired: Option<&'a Desired>,
    pub check: BootstrapCheck,
    pub rest: &'a Rest,
    pub deleting: bool,
    pub now: Timestamp,
}

/// A failure that only a new machine mends.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub state: State,
    pub cause: Option<String>,
    /// The failure is only a time-out of a machine that may well be healthy, so it is not replaced: it has a Node,
    /// or it is to have none and its guest shows nothing wrong.
    pub spared: bool,
}

impl Situation<'_> {
    /// Fills in `status`. `remark` says what becomes of a machine that has failed.
    pub fn write(&self, status: &mut PveMachineStatus, generation: Option<i64>, remark: Option<&str>) {
        // A copied record describes another machine.
        if let Some(state) = self.rest.state.as_ref().filter(|state| state.reason == Reason::RecordInvalid) {
            let mut conditions = Conditions { list: &mut status.conditions, generation, now: self.now };
            return conditions.set(ConditionType::Ready, state);
        }
        let (attempt, boot) = (self.record.vm.as_ref(), self.record.boot());
        status.vm = attempt.map(vm_status);
        if let (Some(attempt), Some(boot)) = (attempt, boot) {
            status.initialization = Some(Initialization { provisioned: true });
            if let Some(desired) = self.desired {
                status.addresses = addresses(desired, attempt);
                status.failure_domain = desired.hosts.domain_of(&attempt.at.host).map(str::to_owned);
                status.bootstrap = self.report(desired, boot);
            }
        }
        let bootstrapped = self.bootstrapped();
        if bootstrapped.reason == Reason::BootstrapFailed {
            status.failure_reason = Some(MachineFailure::BootstrapFailed);
            status.failure_message = Some(bootstrapped.message());
        }
        let mut ready = self.ready();
        if matches!(ready.reason, Reason::WaitingForBootstrap | Reason::BootstrapTimedOut) {
            let warnings = attempt.iter().flat_map(|attempt| attempt.firewall_warnings.iter().flatten());
            ready.detail.extend(warnings.map(|warning| format!("; {warning}")));
        }
        ready.detail.extend(remark.map(|remark| format!(" ({remark})")));
        let mut conditions = Conditions { list: &mut status.conditions, generation, now: self.now };
        conditions.set(ConditionType::Ready, &ready);
        conditions.set(ConditionType::VmProvisioned, &self.provisioned());
        conditions.set(ConditionType::Bootstrapped, &bootstrapped);
        conditions.set_paused(false);
        match self.draining() {
            Some((reason, detail)) => {
                conditions.set_raw(ConditionType::Draining, true, reason.into(), one_line(&detail))
            }
            None => conditions.remove(ConditionType::Draining),
        }
    }

    /// How far the VM has come in leaving its host, if it is to.
    fn draining(&self) -> Option<(DrainReason, String)> {
        let attempt = self.record.vm.as_ref()?;
        let Some(Departure { from, progress, failed }) = attempt.departure() else {
            let is_drained = self.desired?.hosts.is_drained(&attempt.at.host);
            return is_drained
                .then(|| (DrainReason::WaitingToLeave, "waiting for the VM to be ready".into()));
        };
        Some(match (progress, failed) {
            (Progress::Waiting(what), _) => (DrainReason::WaitingToLeave, format!("waiting for {what}")),
            (Progress::Migrating { to, .. }, _) => (DrainReason::Migrating, format!("from {from} to {to}")),
            (Progress::Replacing { since, .. }, _)
                if self.desired.is_some_and(|it| self.now >= it.replacement_deadline(*since)) =>
            {
                let why = "its replacement has not come in time: see the newest machine of its group, and the conditions of its owner";
                (DrainReason::CannotLeave, why.into())
            }
            (Progress::Replacing { why, .. }, _) => {
                (DrainReason::Replacing, format!("it cannot migrate: {why}"))
            }
            (Progress::Blocked(why), _) => (DrainReason::CannotLeave, why.clone()),
            (Progress::Failed, failed) => {
                let FailedMigration { count, to, message, .. } = failed.as_ref()?;
                (DrainReason::MigrationFailed, format!("attempt {count}, to {to}: {message}"))
            }
        })
    }

    /// What is amiss with a VM that runs all the same.
    fn remarks(&self, attempt: &Attempt, boot: &Boot) -> Vec<String> {
        let wants_ha = self
            .desired
            .is_some_and(|desired| desired.high_availability && boot.has_come_up(desired, self.now));
        let is_final = !matches!(boot.pins[..], [] | [Pin::Seed(_)]) || attempt.seeds.stays.is_some();
        let no_ha = (wants_ha && is_final && !boot.pins.is_empty()).then(|| {
            format!("HA could not recover the VM, since {}", attempt.pins_in_words().join(", and "))
        });
        no_ha.into_iter().chain(attempt.firewall_warnings.iter().flatten().cloned()).collect()
    }

    pub fn failure(&self) -> Option<Failure> {
        let boot = self.record.boot();
        let is_proved =
            boot.is_some_and(|boot| boot.verdict() == Verdict::Failed) || self.address_changed().is_some();
        let is_late = self.bootstrapped().reason == Reason::BootstrapTimedOut;
        (is_proved || is_late || self.rest.beyond_repair).then(|| Failure {
            state: self.ready(),
            cause: boot.and_then(|boot| boot.report.as_ref()?.cause.as_ref()).map(ToString::to_string),
            spared: !is_proved
                && (self.desired.is_some_and(Desired::has_node) || boot.is_some_and(is_unjudgeable)),
        })
    }

    /// Says so if the bootstrap data has served, and something keeps its secrets from being taken off storage.
    pub(crate) fn secrets_left(&self) -> Option<String> {
        let (attempt, boot) = (self.record.vm.as_ref()?, self.record.boot()?);
        let desired = self.desired?;
        let seed = attempt.seeds.with_secrets().filter(|_| !boot.needs_data(desired, self.now))?;
        let obstacle = match (&self.rest.state, &boot.seen.lock) {
            (Some(state), _) => state.detail.clone(),
            (None, Some(lock)) => format!("{} is locked ({lock}). {}", attempt.at, unlocking(&attempt.at)),
            (None, None) if boot.seen.presence == Presence::HostDown => "the host is offline".into(),
            (None, None) => return None,
        };
        Some(format!(
            "the seed {} still holds the bootstrap secrets, and capve keeps trying: {obstacle}",
            seed.volume
        ))
    }

    fn address_changed(&self) -> Option<State> {
        let boot = self.record.boot().filter(|boot| boot.seen.presence == Presence::Running)?;
        let (lost, mac) = (boot.fatally_lost_address()?, boot.macs.first()?);
        let now: Vec<_> = boot.addresses.iter().map(ToString::to_string).collect();
        let detail = format!(
            "the guest has {} in place of {lost}, to which its control plane is bound. Reserve {lost} for {mac} in \
             the DHCP server and reboot the guest, or let the Machine be replaced",
            now.join(" and ")
        );
        Some(State::new(Reason::AddressChanged, detail))
    }

    pub(crate) fn ready(&self) -> State {
        let (provisioned, bootstrapped) = (self.provisioned(), self.bootstrapped());
        match &self.rest.state {
            _ if self.deleting => provisioned,
            _ if bootstrapped.reason == Reason::BootstrapFailed => bootstrapped,
            _ if !provisioned.reason.is_true() => provisioned,
            _ if let Some(state) = self.address_changed() => state,
            // A bootstrapped machine stays Ready through an outage, or every rollout would stall.
            _ if bootstrapped.reason.is_true() => {
                State::new(Reason::Ready, self.secrets_left().unwrap_or_default())
            }
            Some(trouble) if bootstrapped.reason == Reason::WaitingForBootstrap => trouble.clone(),
            _ => bootstrapped,
        }
    }

    fn provisioned(&self) -> State {
        let waiting = self.rest.state.clone();
        let (Some(attempt), Some(boot), false) = (&self.record.vm, self.record.boot(), self.deleting) else {
            let state = waiting
                .unwrap_or_else(|| if self.deleting { Reason::Deleting } else { Reason::VMCreating }.into());
            // Abandoning the VM gets past trouble with Proxmox only.
            let may_abandon =
                self.deleting && state.reason.is_trouble() && state.reason != Reason::KubernetesError;
            return if may_abandon { offer_abandon(state) } else { state };
        };
        let at = &attempt.at;
        let mut state = match boot.seen.presence {
            Presence::Running => {
                let lock = boot.seen.lock.as_ref();
                let lock = lock.map(|lock| format!("{at} is locked ({lock}). {}", unlocking(at)));
                let remark = self.secrets_left().or(waiting.map(|state| state.to_string())).or(lock);
                let remarks: Vec<_> = remark.into_iter().chain(self.remarks(attempt, boot)).collect();
                return State::new(Reason::VMRunning, remarks.join("; "));
            }
            Presence::Stopped => {
                let start = format!("run `qm start {}` there", at.vmid);
                let detail = match boot.seen.lock.as_deref() {
                    None => format!("{at} was stopped; to start it, {start}"),
                    Some("suspended") => format!("{at} is hibernated; to resume it, {start}"),
                    Some(lock) => {
                        format!(
                            "{at} is stopped and locked ({lock}). {}; once the lock is gone, {start}",
                            unlocking(at)
                        )
                    }
                };
                State::new(Reason::VMStopped, detail)
            }
            Presence::Halted => halted(at, boot),
            Presence::Gone => {
                State::new(Reason::VMNotFound, format!("{at} was removed; delete the Machine to get another"))
            }
            Presence::HostDown => {
                let detail = format!(
                    "{at}: the host is offline. Once the Machine is deleted, it lets go of the VM after timeouts.hostDown"
                );
                offer_abandon(State::new(Reason::HostUnreachable, detail))
            }
        };
        state.detail.extend(self.secrets_left().map(|note| format!("; {note}")));
        state
    }

    fn bootstrapped(&self) -> State {
        let Some(boot) = self.record.boot() else {
            return State::new(Reason::WaitingForBootstrap, "the VM has not started yet");
        };
        let said =
            boot.report.as_ref().map_or("the guest has not been heard from yet", |report| &report.message);
        match (boot.verdict(), self.desired) {
            (Verdict::Failed, _) => State::new(Reason::BootstrapFailed, said),
            (Verdict::Succeeded, _) => Reason::BootstrapSucceeded.into(),
            _ if boot.accepted => State::new(Reason::NodeJoined, said),
            _ if self.check == BootstrapCheck::None => Reason::BootstrapNotChecked.into(),
            (_, desired) if boot.timed_out => {
                let within =
                    desired.map(|desired| format!(" within {}", show_duration(desired.bootstrap_timeout)));
                State::new(
                    Reason::BootstrapTimedOut,
                    format!("no verdict{}: {said}", within.unwrap_or_default()),
                )
            }
            _ => State::new(Reason::WaitingForBootstrap, said),
        }
    }

    fn report(&self, desired: &Desired, boot: &Boot) -> Option<Report> {
        let mut report = boot.report.clone()?;
        let is_overdue = self.now >= after(boot.at, desired.bootstrap_timeout);
        let awaits_node = desired.identity.node == Node::Awaited && !boot.has_no_kubelet;
        if report.verdict == Verdict::Succeeded && awaits_node && is_overdue {
            report.warnings.push(format!(
                "bootstrap succeeded, but the Machine has no Node after {}. Check that a Node has the providerID {} \
                 (from the kubelet's provider-id argument or the cloud controller manager), that its kubelet runs, \
                 and that the management cluster reaches the control-plane endpoint",
                show_duration(desired.bootstrap_timeout),
                self.record.provider_id(),
            ));
        }
        Some(report)
    }
}

/// Whether the machine runs, and neither a Node nor its guest can say how well.
fn is_unjudgeable(boot: &Boot) -> bool {
    use Cause::*;
    let cause = boot.report.as_ref().and_then(|report| report.cause);
    let shows_nothing = cause.is_none_or(|cause| {
        [
            AgentUnreachable,
            AgentBlocked,
            AgentForbidden,
            AgentFailed,
            EvidenceLost,
            NodeNotJoined,
            SentinelMissing,
        ]
        .contains(&cause)
    });
    boot.has_no_kubelet && boot.seen.presence == Presence::Running && shows_nothing
}

/// Why the guest of a VM that is powered on stands still. Nothing in Proxmox resumes it by itself.
fn halted(at: &VmRef, boot: &Boot) -> State {
    let (state, vmid) = (boot.seen.halted.as_deref().unwrap_or_default(), at.vmid);
    match state {
        "paused" | "prelaunch" | "suspended" => State::new(
            Reason::VMPaused,
            format!("{at} is paused ({state}); to go on, run `qm resume {vmid}` there"),
        ),
        "io-error" => State::new(
            Reason::VMHalted,
            format!(
                "{at} is halted on an I/O error (io-error), most likely because its storage is full: {}. Mend that, \
                 then run `qm resume {vmid}` there",
                boot.storages.join(" or ")
            ),
        ),
        _ => State::new(
            Reason::VMHalted,
            format!(
                "{at} is halted ({state}); run `qm stop {vmid} && qm start {vmid}` there, or delete the Machine"
            ),
        ),
    }
}

fn offer_abandon(mut state: State) -> State {
    state.detail += &format!(
        ". To give the VM up, annotate the PveMachine with {ABANDON_ANNOTATION}=true: deletion then leaves it behind"
    );
    state
}

fn vm_status(attempt: &Attempt) -> VmStatus {
    let seen = attempt.boot.as_ref().map(|boot| boot.seen.clone());
    let state = match seen.as_ref().map(|seen| seen.presence) {
        None => "creating",
        Some(Presence::Running) => "running",
        Some(Presence::Stopped) => "stopped",
        Some(Presence::Halted) => "halted",
        Some(Presence::Gone) => "missing",
        Some(Presence::HostDown) => "unknown",
    };
    let (name, lock, ha) = seen.map(|seen| (seen.name, seen.lock, seen.ha)).unwrap_or_default();
    VmStatus {
        id: attempt.at.vmid.0,
        host: attempt.at.host.to_string(),
        state: state.into(),
        name,
        lock,
        ha,
        storage: attempt.storage_choices.clone(),
        pinned_by: attempt.pins_in_words(),
    }
}

fn addresses(desired: &Desired, attempt: &Attempt) -> Vec<Address> {
    let ips = attempt.addresses().into_iter();
    let ips = ips.map(|ip| Address { kind: AddressKind::InternalIp, address: ip.to_string() });
    [Address { kind: AddressKind::Hostname, address: desired.hostname.clone() }]
        .into_iter()
        .chain(ips)
        .collect()
}
