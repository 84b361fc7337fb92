//! The verdict once cloud-init has ended without a sentinel that counts: failed, or only unproven?

use super::{Case, Ruling};
use crate::api::report::Verdict::{Failed, Pending, Succeeded, Unknown};
use crate::api::report::{Cause, Verdict};
use crate::bootstrap::cloud_init::Error;
use crate::bootstrap::diagnosis::stops_commands;
use crate::bootstrap::evidence::File;
use crate::bootstrap::finding::Finding;
use crate::bootstrap::payload::{Distribution, Sentinel};
use crate::bootstrap::{Format, commands, history, kubeadm, log};

/// How often, and for how many seconds after cloud-init's end, a log that is behind gets another look. It stays
/// behind for as long as a process that the commands started holds the filter's pipe open.
const LOG_WAITS: u8 = 5;
const LOG_PATIENCE: f64 = 30.0;

impl Case<'_> {
    /// Some images pipe the output through a filter that holds it back until after cloud-init has written its result.
    pub(super) fn awaits_log(&self, verdict: Verdict) -> bool {
        let boot = &self.log.last;
        let hangs_on_log = verdict == Failed || verdict == Succeeded && self.is_service_without_node();
        let is_behind =
            self.evidence.has(File::Log) && !boot.is_complete() && kubeadm::failure(&boot.output).is_none();
        let ended = self.history.finished().map(|stamp| stamp.uptime);
        let is_recent =
            self.evidence.uptime().zip(ended).is_none_or(|(now, ended)| now - ended < LOG_PATIENCE);
        let has_time = !self.subject.overdue && self.subject.witness.waits_for_log < LOG_WAITS;
        hangs_on_log && self.evidence.has(File::Result) && is_behind && is_recent && has_time
    }

    /// On a full disk cloud-init gets to its end and cannot write the result.
    pub(super) fn died_of_full_disk(&self) -> bool {
        let unwritten = self.evidence.text(File::BootFinished) == Some("");
        let ended = unwritten || self.log.last.finished || self.log.last.commands_failed();
        ended
            && self.outcome.in_final_stage()
            && (unwritten || self.diagnosis.full_disk().is_some())
            && (self.evidence.has(File::Placeholder)
                || self.log.earlier.is_empty() && self.log.last.commands_failed())
    }

    /// cloud-init has ended, and the sentinel is absent or does not count.
    pub(super) fn finished(&self, service: Option<Distribution>) -> Ruling {
        let boot = &self.log.last;
        if let Some(service) = service.filter(|_| self.evidence.has(File::Sentinel)) {
            return self.service_started(service);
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
        let data_unused = finding.as_ref().is_some_and(|finding| self.left_data_unused(finding));
        if let Some(service) = service.filter(|_| !data_unused) {
            return self.service_started(service);
        }
        let Some(finding) = finding else { return self.finished_quietly() };
        if let Some(line) = kubeadm::sentinel_unwritable(&boot.output) {
            return (Unknown, Finding::new(Cause::SentinelMissing, line).led_to(Some(finding)));
        }
        // A node that loses its seed starts afresh in the eyes of cloud-init.
        let lost_seed = cause == Some(Cause::SeedNotFound) && self.history.may_have_run_before();
        if lost_seed || self.history.may_have_joined_before() {
            return (Unknown, finding.warn(["an earlier boot may have completed the bootstrap".to_owned()]));
        }
        let payload = self.subject.payload;
        let in_error = self.is_in_error();
        // Outside a phase it may be a helper that failed, such as `kubeadm version || install`.
        let kubeadm_failed = kubeadm::failure(&boot.output).is_some()
            && (payload.sentinel() == Sentinel::ByCommands
                || kubeadm::failed_in_phase(&boot.output)
                || in_error && !self.subject.node_joined);
        let proven = match payload.sentinel() {
            _ if kubeadm_failed => payload.sentinel() != Sentinel::InBackground,
            Sentinel::ByCommands => !(self.subject.node_joined && data_unused),
            _ if self.subject.node_joined => false,
            Sentinel::InBackground => data_unused,
            Sentinel::NotWritten => data_unused || payload.is_plain() && in_error,
            Sentinel::Undetermined => data_unused || in_error || self.evidence.has(File::Placeholder),
        };
        (if proven { Failed } else { Unknown }, finding)
    }

    /// cloud-init warns of vendor-data, and of one part among several, in the same words as of all the data.
    fn left_data_unused(&self, finding: &Finding) -> bool {
        let was_used =
            self.evidence.has(File::Placeholder) || self.outcome.errors.iter().any(Error::is_of_commands);
        match finding.cause {
            _ if was_used => false,
            Some(Cause::UserDataNotRecognized) if self.subject.payload.format() == Format::CloudInit => {
                self.log.last.output.is_empty() && !finding.message.contains("unknown content-type")
            }
            Some(
                Cause::UserDataNotParsed
                | Cause::UserDataNotRecognized
                | Cause::TemplateError
                | Cause::SeedNotFound,
            ) => true,
            _ => false,
        }
    }

    /// Where a Node may yet come, a module such as `ntp` that failed proves nothing.
    fn is_in_error(&self) -> bool {
        let awaits_node = self.subject.running_for.is_some();
        let counts = |error: &Error| !awaits_node || error.is_of_commands() || stops_commands(error);
        self.outcome.errors.iter().any(counts) || !self.evidence.has(File::Result)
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
                if self.subject.node_joined
                    || kubeadm::sentinel_unwritable(output).is_some()
                    || self.history.may_have_joined_before() =>
            {
                Unknown
            }
            Sentinel::ByCommands => Failed,
            Sentinel::InBackground => self.undecided(),
            Sentinel::Undetermined if self.evidence.has(File::Placeholder) => Unknown,
            Sentinel::NotWritten if !self.subject.payload.is_plain() => {
                let verdict = if self.subject.node_joined { Unknown } else { self.waiting_for_node() };
                return (
                    verdict,
                    Finding::plain("cloud-init finished, and only a Node can show that kubeadm joined"),
                );
            }
            Sentinel::Undetermined | Sentinel::NotWritten => {
                let complaints = self.diagnosis.complaints();
                return (Succeeded, Finding::plain("cloud-init finished without errors").warn(complaints));
            }
        };
        let mut message = "cloud-init finished, but the sentinel was not written".to_owned();
        let finding = match (log::most_telling(output), self.history.other_instance()) {
            _ if let Some(first) = commands::first_error(output) => first,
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

    pub(super) fn waiting_for_node(&self) -> Verdict {
        if self.wants_explanation() { Unknown } else { Pending }
    }
}
