//! Decides the verdict: a pure function of the evidence and the bootstrap data.

mod finished;
mod service;

use std::time::Duration;

use super::cloud_init::Outcome;
use super::crashes::Crashes;
use super::diagnosis::Diagnosis;
use super::evidence::{Evidence, File, Subject, Witness};
use super::finding::Finding;
use super::history::History;
use super::log::{self, Log};
use super::payload::{Distribution, Sentinel};
use super::{Format, GuestError, hints, kubeadm};
use crate::api::report::Verdict::{Failed, Pending, Succeeded, Unknown};
use crate::api::report::{Cause, Report, Verdict};

/// The same for every look at a healthy guest, so that the status does not change with each.
const RUNNING: &str = "the guest is up, and its bootstrap has not finished";
const LOG_BEHIND: &str = "cloud-init has finished; waiting for its output log, which is behind";
const SILENT: &str = "waiting for the guest agent to answer";
/// A stock image installs its agent at first boot, so a guest without a network can never tell us of that.
const STILL_SILENT: &str = "waiting for the guest agent to answer. A guest that installs its agent at first boot \
    stays silent without DHCP, DNS or a package mirror: check its bridge and VLAN, and open the VM's console";
const LONG_SILENCE: Duration = Duration::from_secs(4 * 60);
/// In seconds. Stands in for the deadline of a VM that has none.
const LONG_UPTIME: f64 = 20.0 * 60.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Judgement {
    pub report: Report,
    /// To be handed to the next look.
    pub witness: Witness,
}

pub fn judge(evidence: &Evidence, subject: &Subject<'_>) -> Judgement {
    let outcome = &Outcome::read(evidence);
    let log = Log::parse(evidence.text(File::Log).unwrap_or_default());
    let log = &evidence.text(File::DebugLog).into_iter().fold(log, Log::with_debug_log);
    let case = Case {
        evidence,
        subject,
        outcome,
        log,
        diagnosis: Diagnosis { outcome, boot: &log.last },
        history: History { evidence, subject, outcome, log },
    };
    let mut witness = subject.witness.clone();
    let (verdict, finding) = match case.decide() {
        (verdict, _) if case.awaits_log(verdict) => {
            witness.waits_for_log += 1;
            (Pending, Finding::plain(LOG_BEHIND))
        }
        ruling => ruling,
    };
    witness.jammed = evidence.is_jammed() || (witness.jammed && !evidence.answered());
    if evidence.obstacle.is_none() {
        if witness.boot_id.is_none() && evidence.was_read(File::BootId) {
            witness.boot_id = Some(case.history.boot_id().unwrap_or_default().to_owned());
        }
        witness.troubled = !verdict.is_final() && (finding.cause.is_some() || verdict == Unknown);
    }
    Judgement { report: finding.report(verdict, subject.payload), witness }
}

type Ruling = (Verdict, Finding);

struct Case<'a> {
    evidence: &'a Evidence,
    subject: &'a Subject<'a>,
    outcome: &'a Outcome,
    log: &'a Log,
    diagnosis: Diagnosis<'a>,
    history: History<'a>,
}

impl Case<'_> {
    fn decide(&self) -> Ruling {
        let (evidence, format) = (self.evidence, self.subject.payload.format());
        let service = self.service();
        if let Some(service) = service.filter(|_| self.subject.node_joined) {
            return (
                Succeeded,
                Finding::plain(format!("{service} started, and its Node has joined")).warn(self.warnings()),
            );
        }
        if format == Format::Talos {
            return self.talos();
        }
        if service.is_none() && (evidence.has(File::Sentinel) || evidence.has(File::WindowsSentinel)) {
            return self.sentinel_found();
        }
        if let Some(obstacle) = &evidence.obstacle {
            return self.unseen(obstacle);
        }
        if matches!(format, Format::Ignition | Format::Windows) {
            return self.sentinel_awaited();
        }
        if evidence.has(File::Result) || self.died_of_full_disk() {
            let (verdict, finding) = self.finished(service);
            let unread = evidence.error(File::Log).map(|error| format!("{}: {error}", File::Log.path()));
            let crashes = Crashes::parse(evidence.text(File::CrashReport).unwrap_or_default());
            return (verdict, crashes.explain(finding).warn(self.diagnosis.warnings()).warn(unread));
        }
        if evidence.lacks(File::Status) { self.not_started() } else { self.running() }
    }

    /// k3s, RKE2 and k0s are services that retry, so neither the sentinel nor an error settles anything.
    fn service(&self) -> Option<Distribution> {
        let payload = self.subject.payload;
        let distribution = match payload.format() {
            Format::Unknown => self.log.last.output.iter().find_map(|line| Distribution::mentioned_in(line)),
            _ => payload.distribution(),
        };
        distribution.filter(|distribution| *distribution != Distribution::Kubeadm)
    }

    fn warnings(&self) -> Vec<String> {
        let command = self.diagnosis.failed_command().map(|finding| finding.message);
        command.into_iter().chain(self.diagnosis.warnings()).collect()
    }

    /// The verdict while there is nothing to go on: worth waiting for, until the Node or the deadline comes.
    fn undecided(&self) -> Verdict {
        if self.subject.node_joined || self.subject.overdue { Unknown } else { Pending }
    }

    /// Whether to name a cause for a guest that is only waiting. None is named while the machine is known to be new.
    fn wants_explanation(&self) -> bool {
        self.subject.overdue || self.subject.running_for.is_none()
    }

    fn sentinel_found(&self) -> Ruling {
        let message = match self.evidence.lacks(File::Result) {
            true if self.evidence.has(File::Status) => {
                "the bootstrap succeeded; cloud-init has not finished yet"
            }
            _ if self.outcome.errors.is_empty() => "the bootstrap succeeded",
            _ => "the bootstrap succeeded, although cloud-init reports an error",
        };

        let finding = Finding::plain(message).warn(self.warnings());
        match self.diagnosis.failed_command() {
            Some(failure) => (Succeeded, finding.led_to(Some(failure))),
            None => (Succeeded, finding.warn(self.diagnosis.complaints())),
        }
    }

    fn unseen(&self, obstacle: &GuestError) -> Ruling {
        let (verdict, cause) = match obstacle {
            GuestError::Silent(_) if !self.wants_explanation() && !self.subject.node_joined => {
                let is_late = self.subject.witness.boot_id.is_none()
                    && self.subject.running_for.is_some_and(|time| time >= LONG_SILENCE);
                return (Pending, Finding::plain(if is_late { STILL_SILENT } else { SILENT }));
            }
            // It has answered before, and a control-plane join can still fail after its Node has come.
            GuestError::Silent(_) if self.subject.witness.boot_id.is_some() && !self.subject.overdue => {
                (Pending, Cause::AgentUnreachable)
            }
            GuestError::Silent(_) => (self.undecided(), Cause::AgentUnreachable),
            GuestError::Failed(_) => (self.undecided(), Cause::AgentFailed),
            GuestError::Blocked(_) => (Unknown, Cause::AgentBlocked),
            GuestError::Forbidden(_) => (Unknown, Cause::AgentForbidden),
        };
        let ignition = cause == Cause::AgentUnreachable && self.subject.payload.format() == Format::Ignition;
        (verdict, Finding::new(cause, obstacle.to_string()).hint(ignition.then_some(hints::IGNITION)))
    }

    fn talos(&self) -> Ruling {
        let message = "Talos does not report on its bootstrap, so only its Node can tell";
        if self.subject.overdue && !self.subject.node_joined {
            return (Unknown, Finding::new(Cause::NodeNotJoined, message).hint(hints::TALOS));
        }
        (Unknown, Finding::plain(message))
    }

    /// Ignition and cloudbase-init leave no result, so nothing ever proves that they failed.
    fn sentinel_awaited(&self) -> Ruling {
        if self.evidence.has(File::Status) {
            let message = "the bootstrap data is for Ignition, but the guest runs cloud-init";
            return (
                self.undecided(),
                Finding::new(Cause::UserDataNotRecognized, message).hint(hints::IGNITION),
            );
        }
        if let Some(service) = self.service().filter(|_| !self.subject.payload.expects_node()) {
            if self.evidence.has(File::Sentinel) {
                return (Succeeded, service::started_without_node(service));
            }
        } else if self.subject.payload.sentinel() == Sentinel::NotWritten || self.service().is_some() {
            let message = "the guest does not report on its bootstrap, so only its Node can tell";
            let finding = Finding::plain(message);
            return (
                Unknown,
                if self.subject.overdue { Finding::new(Cause::NodeNotJoined, message) } else { finding },
            );
        }
        if !self.subject.overdue {
            return (self.undecided(), Finding::plain("waiting for the guest to write the sentinel"));
        }
        let lines = Log::parse(self.evidence.text(File::WindowsLog).unwrap_or_default()).last.output;
        let mut message = "the guest has not written the sentinel".to_owned();
        message.extend(log::most_telling(&lines).map(|line| format!("; cloudbase-init logged: {line}")));
        let hint =
            if self.subject.payload.format() == Format::Windows { hints::WINDOWS } else { hints::IGNITION };
        (Unknown, Finding::new(Cause::SentinelMissing, message).hint(hint).log(log::excerpt(&lines)))
    }

    fn not_started(&self) -> Ruling {
        let evidence = self.evidence;
        let by_kernel =
            evidence.text(File::KernelCommandLine).is_some_and(|line| line.contains("cloud-init=disabled"));
        let finding = if evidence.has(File::DisabledByHand) {
            Finding::new(Cause::CloudInitDisabled, "cloud-init is disabled by /etc/cloud/cloud-init.disabled")
        } else if by_kernel {
            Finding::new(
                Cause::CloudInitDisabled,
                "cloud-init is disabled by cloud-init=disabled on the kernel command line",
            )
        } else if evidence.has(File::Disabled) {
            Finding::new(
                Cause::SeedNotFound,
                "cloud-init was disabled at boot, as it is when it finds no datasource",
            )
        } else if self.wants_explanation() || self.subject.node_joined {
            return (
                self.undecided(),
                Finding::new(Cause::CloudInitNotRun, "cloud-init has not started in this boot"),
            );
        } else {
            return (Pending, Finding::plain(RUNNING));
        };
        // Many people switch cloud-init off once it has done its work, and some images boot by other means.
        let never_ran = self.history.other_instance().is_some() && !self.last_ran_without_seed()
            || evidence.lacks(File::InstanceId) && self.log.is_empty();
        if never_ran && !self.subject.node_joined && self.subject.payload.format() != Format::Unrecognized {
            return (Failed, finding);
        }
        (Unknown, finding.warn(["cloud-init may have done its work in an earlier boot".to_owned()]))
    }

    /// The instance-id on disk is that of a boot without a seed, which says nothing of the boots before it.
    fn last_ran_without_seed(&self) -> bool {
        self.evidence.text(File::InstanceId) == Some("iid-datasource-none")
    }

    fn running(&self) -> Ruling {
        let boot = &self.log.last;
        if !self.evidence.was_read(File::Status) {
            return (Pending, Finding::plain(RUNNING));
        }
        // The commands may yet retry, so an error is named but proves nothing.
        let settled = !kubeadm::is_retrying(&boot.output) && !kubeadm::succeeded(&boot.output);
        let trouble = kubeadm::failure(&boot.output).is_some() && settled
            || self.diagnosis.cloud_init_ran_out_of_space()
            || self.subject.overdue && self.diagnosis.full_disk().is_some();
        if let Some(finding) = self.diagnosis.root_cause().filter(|_| trouble) {
            return (
                Pending,
                finding.prefixed("cloud-init is still running, after an error").warn(self.warnings()),
            );
        }
        if !self.wants_explanation() {
            return (Pending, Finding::plain(RUNNING));
        }
        let mut message = "cloud-init is still running".to_owned();
        message.extend(self.outcome.stage.as_ref().map(|stage| format!(" its {stage} stage")));
        message.extend(boot.last_line().map(|line| format!("; the last line printed was: {line}")));
        let hung = self.subject.overdue || self.evidence.uptime().is_some_and(|uptime| uptime > LONG_UPTIME);
        let finding = Finding::new(if hung { Cause::BootstrapHung } else { Cause::StillRunning }, message);
        (Pending, finding.warn(self.warnings()).log(log::excerpt(&boot.output)))
    }
}
