//! What the doctor found.

use std::fmt;

use serde::Serialize;

use crate::{
    api::{Reason, State, conditions::one_line},
    proxmox::privileges::BEFORE_COMMAND,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    #[strum(serialize = "FAILED")]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub check: Check,
    pub status: Status,
    pub message: String,
    /// What the controller would give in a condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// A shell command. `pveum` and `pvesm` are for a Proxmox host.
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

    /// A command in the words of `state` becomes the mend.
    pub fn failed(check: Check, state: impl Into<State>) -> Self {
        let State { reason, detail } = state.into();
        let (message, mend) = match detail.split_once(BEFORE_COMMAND) {
            Some((problem, command)) => (problem, Some(one_line(command))),
            None => {
                (&*detail, detail.split("run `").nth(1).and_then(|rest| rest.split('`').next()).map(one_line))
            }
        };
        Self { status: Status::Failed, reason: Some(reason), mend, ..Self::ok(check, message) }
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
    pub fn new(all: Vec<Finding>) -> Self {
        let mut findings: Vec<Finding> = Vec::new();
        for finding in all {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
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
