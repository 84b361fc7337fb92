//! The doctor's findings, and the report that prints them as text or JSON.
//!
//! A finding keeps its reason and its mend in fields of their own. Its message is one printable line.

use std::{collections::HashMap, fmt};

use serde::Serialize;

use crate::{
    api::{Reason, State, conditions::one_line},
    proxmox::{Error, privileges::Advice},
};

/// How many of the objects that share a finding are named.
const MAX_SUBJECTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Check {
    Variables,
    Manifest,
    Connection,
    Version,
    Hosts,
    Privileges,
    Machine,
    Storage,
    Capacity,
    Network,
    Firewall,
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
    /// The object that it is about. The report puts that in front of the message.
    #[serde(skip)]
    subject: Option<String>,
    /// Privileges without which Proxmox hides what this finding misses.
    #[serde(skip)]
    pub(super) hidden_without: &'static [&'static str],
}

impl Finding {
    pub fn ok(check: Check, message: impl AsRef<str>) -> Self {
        let message = one_line(message.as_ref());
        Self {
            check,
            status: Status::Ok,
            message,
            reason: None,
            mend: None,
            subject: None,
            hidden_without: &[],
        }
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

    /// Unlike a message, a command is never cut short: half of it could take privileges away.
    pub fn mended_by(self, command: impl AsRef<str>) -> Self {
        Self { mend: Some(command.as_ref().trim().replace(char::is_control, " ")), ..self }
    }

    /// Says which object or URL the finding is about.
    pub fn about(self, subject: &str) -> Self {
        Self { subject: Some(subject.to_owned()).filter(|subject| !subject.is_empty()), ..self }
    }

    /// Has the finding left out if the token lacks one of `privileges`, since that may be its whole cause.
    pub(super) fn unless_lacking(self, privileges: &'static [&'static str]) -> Self {
        Self { hidden_without: privileges, ..self }
    }

    pub(crate) fn is_failure(&self) -> bool {
        self.status == Status::Failed
    }

    fn with_subjects(self, subjects: &[String]) -> Self {
        let named = subjects[..subjects.len().min(MAX_SUBJECTS)].join(", ");
        let message = match subjects.len() {
            0 => return self,
            1..=MAX_SUBJECTS => format!("{named}: {}", self.message),
            count => format!("{named} and {} more: {}", count - MAX_SUBJECTS, self.message),
        };
        Self { message: one_line(&message), ..self }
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
    pub fn new(findings: Vec<Finding>) -> Self {
        let (mut places, mut distinct) = (HashMap::new(), Vec::<(Finding, Vec<String>)>::new());
        for mut finding in findings {
            let subject = finding.subject.take();
            // What is in order is told for each object, since "there is room for 3" does not add up.
            let key = (finding.clone(), subject.clone().filter(|_| finding.status == Status::Ok));
            let place = *places.entry(key).or_insert_with(|| {
                distinct.push((finding, Vec::new()));
                distinct.len() - 1
            });
            let subjects = &mut distinct[place].1;
            subjects.extend(subject.filter(|subject| !subjects.contains(subject)));
        }
        let mut findings: Vec<_> =
            distinct.into_iter().map(|(finding, subjects)| finding.with_subjects(&subjects)).collect();
        findings.sort_by_key(|finding| finding.check);
        Self { ok: !findings.iter().any(Finding::is_failure), findings }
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
        let mut mends = self.findings.iter().filter_map(|finding| finding.mend.as_deref());
        let is_for_host = mends.any(|mend| mend.starts_with("pve") || mend.starts_with("qm "));
        let note =
            if is_for_host { " Commands that start with pve or qm are for a Proxmox host." } else { "" };
        match self.findings.iter().filter(|finding| finding.is_failure()).count() {
            0 => writeln!(f, "\nNothing failed.{note}"),
            failed => writeln!(f, "\n{failed} failed.{note}"),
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
    fn a_problem_that_objects_share_is_told_once() {
        let about = |name: &str| Finding::warning(Check::Machine, "too small").about(name);
        let messages = |names: &[&str]| {
            let report = Report::new(names.iter().copied().map(about).collect());
            Vec::from_iter(report.findings.into_iter().map(|finding| finding.message))
        };
        assert_eq!(messages(&["a", "b", "a"]), ["a, b: too small"]);
        assert_eq!(messages(&["a", "b", "c", "d", "e"]), ["a, b, c and 2 more: too small"]);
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
