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
        match output.iter().position(|line| is_refusal(line)) {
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

/// Does a line say that the service was not installed or not started? Any other complaint may be harmless, and must
/// not cost a healthy control plane its machine.
fn is_refusal(line: &str) -> bool {
    let refusal = regex!(
        r"(?x) \b(k0s|k3s|rke2)['’]?:\ ((command\ )?not\ found|No\ such\ file|Permission\ denied|Exec\ format|cannot\ execute)
        | ^(Job\ for|Failed\ to\ start)\ (k0scontroller|k3s|rke2-server)\.service
        | ^Error:\ (unknown\ flag|invalid\ node\ config|failed\ to\ (install|load|start)|k0s\ has\ not\ been\ installed)"
    );
    refusal.is_match(line)
}
