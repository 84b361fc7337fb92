//! Decides the verdict: a pure function of the evidence and the bootstrap data.

use super::cloud_init::Outcome;
use super::diagnosis::Diagnosis;
use super::evidence::{Evidence, File, Subject, Witness};
use super::finding::Finding;
use super::history::{self, History};
use super::log::{self, Log};
use super::payload::{Distribution, Sentinel};
use super::{Format, GuestError, hints, kubeadm};
use crate::api::report::Verdict::{Failed, Pending, Succeeded, Unknown};
use crate::api::report::{Cause, Report, Verdict};

#[derive(Clone, Debug, PartialEq)]
pub struct Judgement {
    pub report: Report,
    /// To be handed to the next look.
    pub witness: Witness,
}

pub fn judge(evidence: &Evidence, subject: &Subject<'_>) -> Judgement {
    let outcome = &Outcome::read(evidence);
    let log = &Log::parse(evidence.text(File::Log).unwrap_or_default());
    let case = Case {
        evidence,
        subject,
        outcome,
        log,
        diagnosis: Diagnosis { outcome, boot: &log.last },
        history: History { evidence, subject, outcome, log },
    };
    let (verdict, finding) = case.decide();

    let mut witness = subject.witness.clone();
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
            return (verdict, finding.warn(self.diagnosis.warnings()).warn(unread));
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

    /// Is mere waiting worth a cause? Not in a machine known to be young.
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
        let lines = self.diagnosis.failed_command().map(|_| log::excerpt(&self.log.last.output));
        (Succeeded, Finding::plain(message).warn(self.warnings()).log(lines.unwrap_or_default()))
    }

    fn unseen(&self, obstacle: &GuestError) -> Ruling {
        let (verdict, cause) = match obstacle {
            GuestError::Silent(_) if !self.wants_explanation() && !self.subject.node_joined => {
                return (Pending, Finding::plain("waiting for the guest agent to answer"));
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
        if self.subject.payload.sentinel() == Sentinel::NotWritten || self.service().is_some() {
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
        let finding = match self.subject.overdue {
            true => Finding::new(Cause::BootstrapHung, message),
            false => Finding::plain(message).hint(hints::MAY_HANG),
        };
        (Pending, finding.warn(self.warnings()).log(log::excerpt(&boot.output)))
    }

    /// On a full disk cloud-init gets to its end and cannot write the result.
    fn died_of_full_disk(&self) -> bool {
        let unwritten = self.evidence.text(File::BootFinished) == Some("");
        let ended = unwritten || self.log.last.finished || self.log.last.commands_failed();
        ended
            && self.outcome.in_final_stage()
            && (unwritten || self.diagnosis.full_disk().is_some())
            && (self.evidence.has(File::Placeholder)
                || self.log.earlier.is_empty() && self.log.last.commands_failed())
    }

    /// cloud-init has ended, and the sentinel is absent or does not count.
    fn finished(&self, service: Option<Distribution>) -> Ruling {
        let boot = &self.log.last;
        if let Some(service) = service.filter(|_| self.evidence.has(File::Sentinel)) {
            return self.awaiting_node(service);
        }
        if !self.history.commands_ran_in_this_boot() {
            return self.history.explain();
        }
        if service.is_none() && kubeadm::succeeded(&boot.output) {
            let expected = self.subject.payload.sentinel() != Sentinel::NotWritten;
            let missing = expected.then(|| format!("{} is missing", File::Sentinel.path()));
            return (Succeeded, Finding::plain("kubeadm succeeded").warn(missing).warn(self.warnings()));
        }
        if boot.signalled || self.outcome.errors.iter().any(|error| error.text.starts_with("sys.exit(")) {
            return (Unknown, history::interrupted(boot));
        }
        let finding = self.root_cause();
        let cause = finding.as_ref().and_then(|finding| finding.cause);
        let data_unused = matches!(
            cause,
            Some(
                Cause::UserDataNotParsed
                    | Cause::UserDataNotRecognized
                    | Cause::TemplateError
                    | Cause::SeedNotFound
            )
        );
        if let Some(service) = service.filter(|_| !data_unused) {
            return self.awaiting_node(service);
        }
        let Some(finding) = finding else { return self.finished_quietly() };
        if let Some(line) = kubeadm::sentinel_unwritable(&boot.output) {
            return (Unknown, Finding::new(Cause::SentinelMissing, line).led_to(Some(finding)));
        }
        // A node that loses its seed, or is given a new instance-id, starts afresh in the eyes of cloud-init.
        let joined_before = self.log.earlier.iter().any(|boot| kubeadm::succeeded(&boot.output));
        if self.history.may_have_run_before() && (cause == Some(Cause::SeedNotFound) || joined_before) {
            return (Unknown, finding.warn(["an earlier boot may have completed the bootstrap".to_owned()]));
        }
        let payload = self.subject.payload;
        let proven = match payload.sentinel() {
            _ if kubeadm::failure(&boot.output).is_some() => payload.sentinel() != Sentinel::InBackground,
            Sentinel::ByCommands => !(self.subject.node_joined && data_unused),
            _ if self.subject.node_joined => false,
            Sentinel::InBackground => data_unused,
            Sentinel::NotWritten => data_unused || payload.is_plain(),
            Sentinel::Undetermined => true,
        };
        (if proven { Failed } else { Unknown }, finding)
    }

    fn root_cause(&self) -> Option<Finding> {
        let finding = self.diagnosis.root_cause();
        if !self.evidence.has(File::Result)
            && finding.as_ref().is_none_or(|found| found.cause != Some(Cause::DiskFull))
        {
            let message =
                "cloud-init could not write its last files, as happens with no space left on device";
            return Some(Finding::new(Cause::DiskFull, message).led_to(finding));
        }
        let lost_config = finding.as_ref().is_some_and(|found| {
            found.cause == Some(Cause::KubeadmConfigInvalid)
                && regex!("/run/.*no such file").is_match(&found.message)
        });
        if lost_config && self.history.was_cut_short_early() {
            let message = "a reboot before the commands ran removed kubeadm's configuration from /run";
            return Some(Finding::new(Cause::RebootedDuringBootstrap, message).led_to(finding));
        }
        finding
    }

    /// cloud-init reports nothing wrong, and neither does kubeadm.
    fn finished_quietly(&self) -> Ruling {
        let output = &self.log.last.output;
        let verdict = match self.subject.payload.sentinel() {
            Sentinel::ByCommands
                if self.subject.node_joined || kubeadm::sentinel_unwritable(output).is_some() =>
            {
                Unknown
            }
            Sentinel::ByCommands => Failed,
            Sentinel::InBackground => self.undecided(),
            Sentinel::Undetermined if self.evidence.has(File::Placeholder) => Unknown,
            Sentinel::Undetermined | Sentinel::NotWritten => {
                let complaints = output.iter().filter(|line| log::is_complaint(line)).take(3);
                let complaints = complaints.map(|line| format!("a command printed: {line}"));
                return (Succeeded, Finding::plain("cloud-init finished without errors").warn(complaints));
            }
        };
        let mut message = "cloud-init finished, but the sentinel was not written".to_owned();
        let finding = match (log::most_telling(output), self.history.other_instance()) {
            (Some(line), _) if log::is_complaint(line) => {
                Finding::new(Cause::CommandFailed, format!("{message}: {line}"))
            }
            (None, Some(other)) => Finding::new(
                Cause::SeedNotFound,
                format!("cloud-init used another seed, that of instance {other}"),
            ),
            (line, _) => {
                message.extend(line.map(|line| format!("; the last line printed was: {line}")));
                Finding::new(Cause::SentinelMissing, message)
            }
        };
        (verdict, finding.log(log::excerpt(output)))
    }

    fn awaiting_node(&self, service: Distribution) -> Ruling {
        let output = &self.log.last.output;
        let message = format!("cloud-init has finished, and only a Node can show that {service} works");
        let complaint = output.iter().rfind(|line| log::is_complaint(line));
        let root = self
            .diagnosis
            .root_cause()
            .filter(|found| found.cause != Some(Cause::CommandFailed) || complaint.is_none());
        let finding = match (root, complaint) {
            (Some(root), _) => root,
            (None, Some(line)) => Finding::new(Cause::ServiceFailed, line.trim()).log(log::excerpt(output)),
            (None, None) if self.subject.overdue => {
                Finding::new(Cause::NodeNotJoined, message).log(log::excerpt(output))
            }
            (None, None) => return (self.waiting_for_node(), Finding::plain(message)),
        };
        (self.waiting_for_node(), finding)
    }

    fn waiting_for_node(&self) -> Verdict {
        if self.wants_explanation() { Unknown } else { Pending }
    }
}

/// The same for every look at a healthy guest, so that the status does not change with each.
const RUNNING: &str = "the guest is up, and its bootstrap has not finished";
