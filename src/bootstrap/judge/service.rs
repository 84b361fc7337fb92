//! The verdict on k3s, RKE2 and k0s once cloud-init has ended. They are services that retry, and the last two write
//! the sentinel whatever happens, so their Node decides, if they are to have one.

use super::{Case, Ruling};
use crate::api::report::Cause;
use crate::api::report::Verdict::Succeeded;
use crate::bootstrap::evidence::File;
use crate::bootstrap::finding::Finding;
use crate::bootstrap::payload::{Distribution, Sentinel};
use crate::bootstrap::{commands, log};

impl Case<'_> {
    pub(super) fn service_started(&self, service: Distribution) -> Ruling {
        if self.subject.payload.expects_node() {
            return self.awaiting_node(service);
        }
        let output = &self.log.last.output;
        let has_ended_well = self.evidence.has(File::Sentinel)
            || self.subject.payload.sentinel() == Sentinel::NotWritten
                && self.diagnosis.failed_command().is_none();
        match refusal(output) {
            None if has_ended_well => {
                (Succeeded, started_without_node(service).warn(self.diagnosis.complaints()))
            }
            None => self.awaiting_node(service),
            Some(at) => {
                let refusal = || Finding::new(Cause::ServiceFailed, output[at].trim());
                let finding = commands::why_missing(&output[..at]).unwrap_or_else(refusal);
                (self.waiting_for_node(), finding.log(log::excerpt(output)))
            }
        }
    }

    pub(super) fn is_service_without_node(&self) -> bool {
        self.service().is_some() && !self.subject.payload.expects_node()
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
            _ if let Some(first) =
                commands::first_error(output).filter(|first| first.cause != Some(Cause::CommandFailed)) =>
            {
                first
            }
            (None, Some(line)) => Finding::new(Cause::ServiceFailed, line.trim()).log(log::excerpt(output)),
            (None, None) if self.subject.overdue => {
                Finding::new(Cause::NodeNotJoined, message).log(log::excerpt(output))
            }
            (None, None) => return (self.waiting_for_node(), Finding::plain(message)),
        };
        (self.waiting_for_node(), finding)
    }
}

pub(super) fn started_without_node(service: Distribution) -> Finding {
    Finding::plain(format!("{service} started, in a role that has no Node"))
}

/// The line that shows that the service was never started. Any other complaint may be harmless or be overcome by a
/// retry, and must not cost a healthy control plane its machine.
fn refusal(output: &[String]) -> Option<usize> {
    let missing =
        regex!(r"[0-9]: (\S*/)?k0s: ((command )?not found|No such file|Permission denied|cannot execute)");
    let refused = regex!(
        r"^Error: (unknown flag|invalid node config|failed to (install|load)|k0s has not been installed)"
    );
    let installed =
        output.iter().rposition(|line| line.contains("k0s is now executable")).map_or(0, |at| at + 1);
    // One such line may be a test of whether k0s is there. If it is not, `k0s install` and `k0s start` each give one.
    let not_found: Vec<_> = (installed..output.len()).filter(|at| missing.is_match(&output[*at])).collect();
    let first = not_found.first().copied().filter(|_| not_found.len() >= 2);
    first.or_else(|| (installed..output.len()).find(|at| refused.is_match(&output[*at])))
}
