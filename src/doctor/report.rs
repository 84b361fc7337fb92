//! The doctor's findings, and the report that prints them as text or JSON.
//!
//! A finding keeps its reason and its mend in fields of their own. Its message is one printable line.

use std::{collections::HashSet, fmt};

use serde::Serialize;

use crate::{
    api::{Reason, State, conditions::one_line},
    proxmox::{Error, privileges::Advice},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Check {
    Connection,
    Version,
    Hosts,
    Privileges,
    Machine,
    Capacity,
    Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    #[strum(serialize = "FAILED")]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    pub check: Check,
    pub status: Status,
    pub message: String,
    /// The reason that the controller would give in a condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// A shell command that mends the problem. `pveum`, `pvesm` and `qm` are for a Proxmox host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mend: Option<String>,
}

impl Finding {
    pub fn ok(check: Check, message: impl AsRef<str>) -> Self {
        Self { check, status: Status::Ok, message: one_line(message.as_ref()), reason: None, mend: None }
    }

    pub fn warning(check: Check, message: impl AsRef<str>) -> Self {
        Self { status: Status::Warning, ..Self::ok(check, message) }
    }

    pub fn failed(check: Check, state: impl Into<State>) -> Self {
        let State { reason, detail, command } = state.into();
        let mend = command.as_deref().map(one_line);
        Self { status: Status::Failed, reason: Some(reason), mend, ..Self::ok(check, detail) }
    }

    pub(super) fn advised(check: Check, reason: Reason, advice: Advice) -> Self {
        Self::failed(check, State::new(reason, advice.problem).with_command(advice.command))
    }

    /// A call to Proxmox failed.
    pub(super) fn of_error(mut error: Error) -> Self {
        match (error.advice.take(), State::from(error)) {
            (Some(advice), state) => Self::advised(Check::Connection, state.reason, *advice),
            (None, state) => Self::failed(Check::Connection, state),
        }
    }

    pub fn mended_by(self, command: impl AsRef<str>) -> Self {
        Self { mend: Some(one_line(command.as_ref())), ..self }
    }

    /// Says which object or URL the finding is about.
    pub fn about(self, subject: &str) -> Self {
        Self { message: one_line(&format!("{subject}: {}", self.message)), ..self }
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// Nothing failed; there may be warnings.
    pub ok: bool,
    pub findings: Vec<Finding>,
}

impl Report {
    /// Orders the findings by check. Machines often share a problem, which is told once.
    pub fn new(mut findings: Vec<Finding>) -> Self {
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert(finding.clone()));
        findings.sort_by_key(|finding| finding.check);
        Self { ok: findings.iter().all(|finding| finding.status != Status::Failed), findings }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { check, status, message, mend, .. } in &self.findings {
            writeln!(f, "{status:<8} {check:<11} {message}")?;
            if let Some(command) = mend {
                writeln!(f, "{:>20} {command}", "run:")?;
            }
        }
        match self.findings.iter().filter(|finding| finding.status == Status::Failed).count() {
            0 => writeln!(f, "\nNothing failed."),
            failed => writeln!(f, "\n{failed} failed. Commands that start with pve are for a Proxmox host."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxmox::ErrorKind;

    #[test]
    fn a_name_that_reads_like_advice_does_not_become_the_mend() {
        for name in ["run `reboot`", "a. On a Proxmox host, run: reboot"] {
            let detail = format!("no template has the name {name}");
            let error = Error::new(ErrorKind::Other, &detail);
            for finding in
                [Finding::failed(Check::Machine, State::invalid(&detail)), Finding::of_error(error)]
            {
                assert_eq!((&finding.message, finding.mend), (&detail, None));
            }
        }
    }

    #[test]
    fn a_refusal_of_proxmox_keeps_its_problem_and_its_command_apart() {
        let advice = Advice { problem: "no pool".into(), command: "pveum pool add a".into() };
        let error = Error::new(ErrorKind::Forbidden, advice.to_string());
        let finding = Finding::of_error(Error { advice: Some(advice.into()), ..error });
        assert_eq!((&*finding.message, finding.mend.as_deref()), ("no pool", Some("pveum pool add a")));
        assert_eq!(finding.reason, Some(Reason::PermissionDenied));
    }
}
