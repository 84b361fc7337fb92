//! Judges every observation of every recorded guest, with and without its bootstrap data.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use capve::api::report::{Cause, Report, Verdict};
use capve::bootstrap::{self, Depth, Guest, GuestError, Judgement, Payload, Subject, Witness};
use futures::executor::block_on;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Recording {
    pub scenario: String,
    pub user_data: Option<String>,
    pub truth: Truth,
    pub secrets: Vec<String>,
    observations: Vec<Observation>,
    #[serde(skip)]
    pub path: PathBuf,
}

#[derive(Deserialize)]
pub struct Truth {
    pub bootstrapped: bool,
    cause: String,
    pub evidence: Option<String>,
    /// A pattern for the one-line message.
    message: Option<String>,
}

#[derive(Deserialize)]
struct Observation {
    t: f64,
    agent: bool,
    #[serde(default)]
    files: BTreeMap<String, Option<String>>,
    #[serde(default)]
    file_errors: BTreeMap<String, AgentError>,
    #[serde(default)]
    exec: BTreeMap<String, Value>,
    #[serde(skip)]
    reads: AtomicUsize,
}

#[derive(Deserialize)]
struct AgentError {
    desc: String,
}

impl Guest for Observation {
    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, GuestError> {
        self.reads.fetch_add(1, Relaxed);
        match self.file_errors.values().next() {
            _ if !self.agent => Err(GuestError::Silent("QEMU guest agent is not running".into())),
            Some(error) => Err(GuestError::Blocked(error.desc.clone())),
            None => Ok(self.files.get(path).cloned().flatten().map(String::into_bytes)),
        }
    }
}

pub fn recordings() -> Vec<Recording> {
    let directory = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/corpus")).unwrap();
    let mut paths: Vec<_> = directory.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    paths.sort();
    assert!(!paths.is_empty());
    let load = |path: PathBuf| {
        let recording = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        Recording { path, ..recording }
    };
    paths.into_iter().map(load).collect()
}

pub fn recording(scenario: &str) -> Recording {
    recordings().into_iter().rfind(|recording| recording.scenario == scenario).unwrap()
}

impl Recording {
    /// What one look at the last observation should give. Short of proof, that is not the truth itself.
    pub fn expected(&self) -> (Verdict, Option<Cause>) {
        use {Cause::*, Verdict::*};
        let (verdict, cause) = match self.truth.cause.as_str() {
            "none" if self.scenario == "reboot-after-success" => (Unknown, EvidenceLost),
            "none" | "post-command-failed" => return (Succeeded, None),
            _ if self.scenario == "stamped-late-flush" => return (Pending, None),
            "runcmd-hung" => (Pending, StillRunning),
            "agent-never-answers" => (Pending, AgentUnreachable),
            "unobservable-agent-blocked" => (Unknown, AgentBlocked),
            "rebooted-mid-bootstrap" => (Unknown, RebootedDuringBootstrap),
            "stale-instance-state" => (Unknown, StaleTemplate),
            "cloud-init-disabled" => (Failed, CloudInitDisabled),
            "disk-full" | "disk-full-at-pull" => (Failed, DiskFull),
            "kubeadm-endpoint-unreachable" | "endpoint-never-up" => (Failed, KubeadmEndpointUnreachable),
            "kubeadm-missing" => (Failed, KubeadmNotFound),
            "kubeadm-preflight" => (Failed, KubeadmPreflightFailed),
            "no-datasource" => (Failed, SeedNotFound),
            "user-data-invalid-yaml" => (Failed, UserDataNotParsed),
            "user-data-template-syntax" => (Failed, TemplateError),
            "write-files-failed" => (Failed, CloudInitModuleFailed),
            "command-fails" => (Failed, CommandFailed),
            "no-dns" => (Failed, NameNotResolved),
            "clock-behind" => (Failed, DownloadFailed),
            "package-install-fails" => (Failed, PackageInstallFailed),
            "node-name-taken" => (Failed, NodeNameTaken),
            "ca-hash-mismatch" => (Failed, KubeadmCertificatesFailed),
            "image-not-found" => (Failed, KubeadmImagePullFailed),
            "kubelet-failed" | "kubelet-label-refused" => (Failed, KubeadmKubeletFailed),
            "control-plane-failed" | "wrong-cgroup-driver" | "api-server-flag-unknown" => {
                (Failed, KubeadmControlPlaneFailed)
            }
            other => panic!("no expectation for {other}"),
        };
        (verdict, Some(cause))
    }

    fn payload(&self) -> Payload {
        self.user_data.as_ref().map_or_else(Payload::unknown, |data| Payload::new(data.as_bytes()))
    }

    pub fn last_index(&self) -> usize {
        self.observations.len() - 1
    }

    fn last(&self) -> &Observation {
        self.observations.last().unwrap()
    }

    /// The report on the last observation.
    pub fn report(&self) -> Report {
        look(self.last(), &stranger(&self.payload(), &Witness::default()), Depth::Thorough).report
    }

    /// The file at `path` in the last observation.
    pub fn file(&mut self, path: &str) -> &mut Option<String> {
        self.observations.last_mut().unwrap().files.entry(path.into()).or_default()
    }

    /// What a command printed at the last observation.
    pub fn output_of(&self, program: &str) -> &str {
        let mut commands = self.last().exec.iter();
        commands.find(|(command, _)| command.starts_with(program)).unwrap().1["stdout"].as_str().unwrap()
    }

    /// Follows the guest as the controller does, up to the first final verdict.
    fn watch(&self, depth: Depth, mut on_look: impl FnMut(&Report, &Witness, usize)) {
        let (payload, mut witness) = (self.payload(), Witness::default());
        for observation in &self.observations {
            let running_for = Some(Duration::from_secs_f64(observation.t));
            let subject = Subject { running_for, ..stranger(&payload, &witness) };
            let judgement = look(observation, &subject, depth);
            on_look(&judgement.report, &witness, observation.reads.swap(0, Relaxed));
            if judgement.report.verdict.is_final() {
                break;
            }
            witness = judgement.witness;
        }
    }
}

fn stranger<'a>(payload: &'a Payload, witness: &'a Witness) -> Subject<'a> {
    Subject { payload, witness, instance_id: None, node_joined: false, overdue: false, running_for: None }
}

fn look(guest: &Observation, subject: &Subject<'_>, depth: Depth) -> Judgement {
    bootstrap::judge(&block_on(bootstrap::gather(guest, subject, depth)), subject)
}

#[test]
fn the_last_observation_gets_its_verdict_cause_and_evidence() {
    for recording in recordings() {
        for payload in [recording.payload(), Payload::unknown()] {
            let report =
                look(recording.last(), &stranger(&payload, &Witness::default()), Depth::Thorough).report;
            let context = format!("{}: {report:#?}", recording.path.display());
            assert_eq!((report.verdict, report.cause), recording.expected(), "{context}");
            // The one pattern with a look-ahead has a test of its own.
            let pattern = recording.truth.message.as_deref().filter(|pattern| !pattern.contains("(?!"));
            assert!(Regex::new(pattern.unwrap_or_default()).unwrap().is_match(&report.message), "{context}");
            assert!(
                !report.message.contains("rate limiter") && !report.message.contains(".go:"),
                "{context}"
            );
            let said = if recording.truth.bootstrapped { report.warnings.join("\n") } else { report.message };
            assert!(said.contains(recording.truth.evidence.as_deref().unwrap_or_default()), "{context}");
            assert!(report.cause.is_none() || report.hint.is_some(), "{context}");
        }
    }
}

#[test]
fn no_look_gives_the_opposite_of_the_truth_or_a_secret() {
    for recording in recordings() {
        let opposite = if recording.truth.bootstrapped { Verdict::Failed } else { Verdict::Succeeded };
        for payload in [recording.payload(), Payload::unknown()] {
            for observation in &recording.observations {
                for (depth, overdue, node_joined) in [
                    (Depth::Glance, false, false),
                    (Depth::Thorough, false, false),
                    (Depth::Thorough, true, false),
                    (Depth::Thorough, true, true),
                ] {
                    let witness = Witness::default();
                    let subject = Subject { overdue, node_joined, ..stranger(&payload, &witness) };
                    let report = look(observation, &subject, depth).report;
                    let context = format!("{} at {} s: {report:#?}", recording.path.display(), observation.t);
                    assert_ne!(report.verdict, opposite, "{context}");
                    assert!(!recording.secrets.iter().any(|secret| context.contains(secret)), "{context}");
                }
            }
        }
    }
}

#[test]
fn a_log_that_is_behind_gets_more_looks_and_then_is_said_to_be_behind() {
    let (early, late) = (recording("stamped-late-flush"), recording("stamped-check-fails"));
    let payload = early.payload();
    let first = look(early.last(), &stranger(&payload, &Witness::default()), Depth::Glance);
    let second = look(late.last(), &stranger(&payload, &first.witness), Depth::Glance).report;
    assert_eq!((first.report.verdict, second), (Verdict::Pending, late.report()));

    let again =
        |last: &Judgement| Some(look(early.last(), &stranger(&payload, &last.witness), Depth::Glance));
    let mut reports = std::iter::successors(Some(first), again).take(10).map(|judgement| judgement.report);
    let last = reports.find(|report| report.verdict == Verdict::Failed).expect("the waiting ends");
    assert!(last.message.contains("have not reached the output log"), "{last:?}");
}

#[test]
fn a_hang_is_named_at_the_deadline_with_its_last_line() {
    let recording = recording("runcmd-hangs");
    let (payload, witness) = (recording.payload(), Witness::default());
    let report =
        look(recording.last(), &Subject { overdue: true, ..stranger(&payload, &witness) }, Depth::Glance)
            .report;
    assert_eq!((report.verdict, report.cause), (Verdict::Pending, Some(Cause::BootstrapHung)));
    assert!(report.message.ends_with("waiting for data disk"), "{report:?}");
}

#[test]
fn the_age_of_the_machine_proves_a_stale_template() {
    let mut last = Report::default();
    recording("stale-template-same-instance-id").watch(Depth::Glance, |report, _, _| last = report.clone());
    assert_eq!((last.verdict, last.cause), (Verdict::Failed, Some(Cause::StaleTemplate)));
}

#[test]
fn a_reboot_that_was_watched_is_not_a_stale_template() {
    let mut last = Report::default();
    recording("reboot-mid-bootstrap").watch(Depth::Glance, |report, _, _| last = report.clone());
    assert_eq!((last.verdict, last.cause), (Verdict::Unknown, Some(Cause::RebootedDuringBootstrap)));
}

#[test]
fn a_healthy_guest_costs_one_read_a_glance_and_its_report_holds_still() {
    for scenario in ["still-running", "success", "success-deprecated-keys", "join-succeeds-post-fails"] {
        let (mut pending, mut last) = (Vec::new(), Verdict::Pending);
        recording(scenario).watch(Depth::Glance, |report, witness, reads| {
            let known = *witness != Witness::default();
            let budget = if report.verdict.is_final() {
                4
            } else if known {
                1
            } else {
                3
            };
            assert!(reads <= budget, "{scenario}: {reads} reads for {report:?}");
            pending.extend((known && !report.verdict.is_final()).then(|| report.clone()));
            last = report.verdict;
        });
        pending.dedup();
        assert!(pending.len() <= 1, "{scenario}: {pending:?}");
        assert_eq!(last, Verdict::Succeeded, "{scenario}");
    }
}

#[test]
fn the_checks_before_boot_refuse_only_data_that_the_guest_could_not_read() {
    for recording in recordings() {
        let Some(data) = &recording.user_data else { continue };
        let outcome = bootstrap::check(data.as_bytes(), capve::seed::META_DATA_KEYS);
        let context = format!("{}: {outcome:?}", recording.path.display());
        assert_eq!(outcome.is_err(), recording.truth.cause.starts_with("user-data"), "{context}");
        assert_eq!(outcome.unwrap_or_default(), [""; 0], "{context}");
        assert!(!recording.secrets.iter().any(|secret| context.contains(secret)), "{context}");
    }
}
