//! Did the commands run in this boot? A reboot empties `/run`, after which a good join, an interrupted one and
//! a clone of a used template all look like a failure that a later command hid.

use super::cloud_init::Outcome;
use super::diagnosis::Diagnosis;
use super::evidence::{Evidence, File, Subject};
use super::finding::Finding;
use super::kubeadm;
use super::log::{self, Boot, Log, Stamp};
use crate::api::report::{Cause, Verdict};

pub(super) struct History<'a> {
    pub evidence: &'a Evidence,
    pub subject: &'a Subject<'a>,
    pub outcome: &'a Outcome,
    pub log: &'a Log,
}

impl History<'_> {
    /// True only on a positive sign, or when there is no trace of any other boot.
    pub fn commands_ran_in_this_boot(&self) -> bool {
        if self.evidence.has(File::Placeholder)
            || self.outcome.errors.iter().any(|error| error.is_of_commands())
        {
            return true;
        }
        match (
            self.commands_began(),
            self.finished().or(self.log.last.latest.filter(|_| self.log.last.finished)),
        ) {
            // A clock that was set back can put an earlier boot's time inside this one.
            (Some(began), Some(finished)) => {
                finished.boot_covers(began)
                    && !self
                        .log
                        .earlier
                        .iter()
                        .any(|boot| boot.finished && boot.latest.is_some_and(|end| end.boot_covers(began)))
            }
            _ => self.evidence.error(File::Semaphore).is_none() && !self.may_have_run_before(),
        }
    }

    /// When cloud-init last finished, by its own file.
    pub fn finished(&self) -> Option<Stamp> {
        let mut fields = self.evidence.text(File::BootFinished)?.split(" - ");
        let uptime = fields.next()?;
        Stamp::parse(fields.next()?, uptime)
    }

    /// Is there a trace of an earlier boot that could have been this machine's?
    pub fn may_have_run_before(&self) -> bool {
        let first = self.subject.witness.boot_id.as_deref().filter(|id| !id.is_empty());
        let rebooted = first.zip(self.boot_id()).is_some_and(|(first, now)| first != now);
        rebooted || self.log.earlier.iter().any(|boot| !self.predates_machine(boot))
    }

    /// A node that is given a new instance-id runs its commands again, and kubeadm then trips over its own work.
    pub fn may_have_joined_before(&self) -> bool {
        self.log.earlier.iter().filter(|boot| !self.predates_machine(boot)).any(|boot| {
            let ran_kubeadm = boot.output.iter().any(|line| line.contains("kubeadm"));
            let went_well = ran_kubeadm && boot.finished && kubeadm::failure(&boot.output).is_none();
            kubeadm::succeeded(&boot.output) || went_well && self.sign_of_cloning(boot).is_none()
        })
    }

    pub fn boot_id(&self) -> Option<&str> {
        self.evidence.text(File::BootId).map(|id| &id[..id.floor_char_boundary(36)])
    }

    /// The instance that cloud-init believes this is, if that is not the one in our seed.
    pub fn other_instance(&self) -> Option<&str> {
        let (seen, ours) = self.evidence.text(File::InstanceId).zip(self.subject.instance_id)?;
        (!seen.eq_ignore_ascii_case(ours)).then_some(seen)
    }

    /// The last boot before this one ended before the commands began.
    pub fn was_cut_short_early(&self) -> bool {
        self.log.earlier.last().is_some_and(|boot| !boot.finished && !self.predates_machine(boot))
    }

    /// What can still be said when the commands ran before this boot.
    pub fn explain(&self) -> (Verdict, Finding) {
        let instance = self.evidence.text(File::InstanceId).unwrap_or("unknown");
        let boot = self.boot_of_commands();
        let lines = boot.map(|boot| log::excerpt(&boot.output)).unwrap_or_default();

        let foreign = !self.is_our_instance() && boot.is_some_and(|boot| self.predates_machine(boot));
        let sign = boot.and_then(|boot| self.sign_of_cloning(boot)).filter(|_| !self.is_our_instance());
        if foreign || sign.is_some() || self.other_instance().is_some() {
            let sign = sign.unwrap_or_else(|| "before this machine was made".into());
            let message =
                format!("cloud-init skipped the commands: they already ran for instance {instance}, {sign}");
            let proven = foreign && !self.subject.node_joined;
            let verdict = if proven { Verdict::Failed } else { Verdict::Unknown };
            return (verdict, Finding::new(Cause::StaleTemplate, message).log(lines));
        }
        let lost = format!(
            "the commands of instance {instance} ran in an earlier boot and logged no error, but a reboot removes the sentinel"
        );
        let lost = (Verdict::Unknown, Finding::new(Cause::EvidenceLost, lost).log(lines.clone()));
        let Some(boot) = boot else { return lost };

        if kubeadm::succeeded(&boot.output) {
            let joined = Finding::plain("kubeadm succeeded in an earlier boot");
            return if self.is_our_instance() { (Verdict::Succeeded, joined) } else { lost };
        }
        if let Some(trouble) = (Diagnosis { outcome: &Outcome::default(), boot }).root_cause() {
            return (Verdict::Unknown, trouble.prefixed("in an earlier boot"));
        }
        let failed_module =
            boot.warnings.iter().find(|line| regex!(r"^Running module \S+ .*failed").is_match(line));
        if let Some(line) = failed_module.filter(|_| boot.finished) {
            return (
                Verdict::Unknown,
                Finding::new(Cause::CloudInitModuleFailed, line).prefixed("in an earlier boot"),
            );
        }
        // A custom `final_message` replaces the line that says "finished", in every boot.
        if !boot.finished && (boot.signalled || self.log.last.finished) {
            return (Verdict::Unknown, interrupted(boot));
        }
        if self.subject.payload.is_plain() || !self.subject.payload.expects_node() {
            return (
                Verdict::Succeeded,
                Finding::plain("cloud-init finished without errors, in an earlier boot"),
            );
        }
        lost
    }

    /// No template can have had our instance-id, so whatever ran under it ran on this machine.
    fn is_our_instance(&self) -> bool {
        self.subject.instance_id.is_some()
            && self.evidence.has(File::InstanceId)
            && self.other_instance().is_none()
    }

    fn commands_began(&self) -> Option<f64> {
        self.evidence.text(File::Semaphore)?.split_once(':')?.1.trim().parse().ok()
    }

    fn boot_of_commands(&self) -> Option<&Boot> {
        let mut boots = self.log.earlier.iter().filter(|boot| boot.reached_final_stage());
        let by_time = self.commands_began().and_then(|began| {
            boots.clone().rfind(|boot| boot.final_stage.is_some_and(|stage| stage.time <= began + 1.0))
        });
        by_time.or_else(|| boots.clone().rfind(|boot| !boot.output.is_empty())).or_else(|| boots.next())
    }

    /// The machine has not existed long enough for both that boot and this one. No wall clock is trusted.
    fn predates_machine(&self, boot: &Boot) -> bool {
        let uptime = self.evidence.uptime();
        let (Some(age), Some(uptime), Some(other)) = (self.subject.running_for, uptime, boot.latest) else {
            return false;
        };
        // The age was taken before the look, which may have waited its turn.
        const SLACK: f64 = 10.0;
        let before_this_boot = age.as_secs_f64() - uptime;
        (-SLACK..other.uptime - SLACK).contains(&before_this_boot)
    }

    fn sign_of_cloning(&self, boot: &Boot) -> Option<String> {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
        let names = boot.hostname.as_deref().zip(self.evidence.text(File::Hostname));
        if let Some((then, now)) = names.filter(|(then, now)| short(then) != short(now)) {
            return Some(format!("on a machine named {then} (this is {now})"));
        }
        let (then, now) = (boot.mac_addresses.first()?, &self.log.last.mac_addresses);
        (!now.is_empty() && !now.contains(then)).then(|| format!("on a machine with the MAC address {then}"))
    }
}

pub(super) fn interrupted(boot: &Boot) -> Finding {
    let mut message = "the guest was shut down or rebooted before cloud-init had finished".to_owned();
    message.extend(boot.last_line().map(|line| format!("; the last line printed was: {line}")));
    Finding::new(Cause::RebootedDuringBootstrap, message).log(log::excerpt(&boot.output))
}
