//! Reads kubeadm's output among whatever else the commands printed.
//!
//! kubeadm ends every failure the same way. It prints the error, which starts with `error: ` from 1.34 and
//! with `error execution phase <name>: ` once its configuration is accepted, and may span lines. Then comes
//! a line about the stack trace or, at `--v=5`, the trace itself.

use super::finding::Finding;
use super::{hints, log};
use crate::api::report::Cause;

const PHASE: &str = "error execution phase ";
/// How far apart the lines of one error may be.
const REACH: usize = 40;

/// Did kubeadm announce that it was done, with no failed run after that? One phase, run by itself, undoes nothing.
pub(super) fn succeeded(lines: &[String]) -> bool {
    let done = regex!(
        r"(?x) ^This\ node\ has\ joined\ the\ cluster | ^Your\ Kubernetes\ control-plane\ has\ initialized\ successfully"
    );
    let Some(at) = lines.iter().rposition(|line| done.is_match(line)) else { return false };
    let is_of_a_run =
        |line: &&String| begins_run(line) || fails_preflight(line) || line.starts_with("[reset]");
    !lines[at..].iter().skip_while(|line| !is_of_a_run(line)).any(|line| line.contains(PHASE))
}

fn begins_run(line: &str) -> bool {
    line.contains("Running pre-flight checks")
}

fn fails_preflight(line: &str) -> bool {
    line.split_once(PHASE).is_some_and(|(_, phase)| phase.starts_with("preflight"))
}

/// Did `init` or `join` itself fail?
pub(super) fn failed_in_phase(lines: &[String]) -> bool {
    lines.iter().any(|line| line.contains(PHASE))
}

/// The shell got as far as writing the sentinel, and could not.
pub(super) fn sentinel_unwritable(lines: &[String]) -> Option<&String> {
    let refusal =
        regex!(r"runcmd: (line )?[0-9]+: (cannot create )?/run/cluster-api/bootstrap-success\.complete: ");
    lines.iter().find(|line| refusal.is_match(line))
}

/// Has kubeadm been started again since it last failed?
pub(super) fn is_retrying(lines: &[String]) -> bool {
    lines.iter().rev().take_while(|line| !ends_failure(line)).any(|line| begins_run(line))
}

/// The lines from the attempt that matters. That is the first to get past the preflight checks, since later ones trip
/// over its remains. An attempt that fails those checks leaves none, so the next one's word is newer.
fn from_telling_attempt(mut lines: &[String]) -> &[String] {
    while let Some(end) = lines.iter().position(|line| line.contains(PHASE))
        && fails_preflight(&lines[end])
        && let Some(gap) = lines[end + 1..].iter().position(|line| begins_run(line))
        && failed_in_phase(&lines[end + 1 + gap..])
    {
        lines = &lines[end + 1 + gap..];
    }
    lines
}

/// The failure that matters. One inside a phase is `init` or `join` itself, not a helper such as
/// `kubeadm config images pull`.
pub(super) fn failure(lines: &[String]) -> Option<Finding> {
    let lines = from_telling_attempt(lines);
    let end = lines
        .iter()
        .position(|line| line.contains(PHASE))
        .or_else(|| lines.iter().position(|l| ends_failure(l)));
    let Some(end) = end else { return not_started(lines) };
    let error = error_around(lines, end);
    let before = &lines[end.saturating_sub(REACH)..end];
    let checks: Vec<_> =
        before.iter().chain(error).map(|l| l.trim()).filter(|l| l.starts_with("[ERROR ")).collect();

    let words = words_of(error, before);
    let phase = words.split_once(PHASE).and_then(|(_, rest)| rest.split(':').next()).unwrap_or_default();
    let kubelet = before.iter().rfind(|line| {
        regex!(r"kubelet (isn't running or|is not) healthy|10248/healthz.*(error|refused)").is_match(line)
    });

    let (cause, message) = if checks.first().is_some_and(|_| checks.iter().all(|check| is_pull(check))) {
        // Every image fails in the same words, and each layer of the error names its image again.
        let layers = regex!(r#"^(.*?failed to pull image [^ ]+) .*(?:image|reference) \\?"[^"]*": "#);
        let check = layers.replace(checks[0], "$1 ");
        let others = (checks.len() > 1).then(|| format!(" (and {} more images)", checks.len() - 1));
        (Cause::KubeadmImagePullFailed, format!("kubeadm: {check}{}", others.unwrap_or_default()))
    } else if !checks.is_empty() {
        (Cause::KubeadmPreflightFailed, format!("kubeadm's preflight checks failed: {}", checks.join("; ")))
    } else if let Some(kubelet) =
        kubelet.filter(|_| phase == "wait-control-plane" && !words.contains("kubelet"))
    {
        (Cause::KubeadmKubeletFailed, format!("kubeadm: {words}: {}", kubelet.trim()))
    } else {
        let cause = classify(phase, &words.to_lowercase());
        // Its client's rate limiter is only the last thing to notice that the time is up.
        let limiter = regex!("client rate limiter Wait returned an error: .*(deadline|canceled)( exceeded)?");
        let mut message = format!("kubeadm: {}", limiter.replace(&words, "no answer in time"));
        // Only the warnings of etcd's client name the member that does not answer.
        let mut of_etcd = before.iter().rev().filter(|line| line.contains("etcd-client"));
        let member = of_etcd.find_map(|line| regex!(r#"dial tcp [^"\\]+"#).find(line));
        message.extend(
            member.filter(|_| cause == Cause::KubeadmEtcdFailed).map(|it| format!("; {}", it.as_str())),
        );
        (cause, message)
    };
    let context = before.iter().filter(|line| log::is_complaint(line) || line.contains("-check] "));
    let context: Vec<_> = context.collect();
    let shown = context[context.len().saturating_sub(10)..].iter().copied().chain(error).cloned();
    let hint = hints::for_preflight(&checks)
        .or(hints::for_words(&message).filter(|_| cause != Cause::KubeadmConfigInvalid));
    Some(Finding::new(cause, message).hint(hint).log(shown))
}

fn is_pull(check: &str) -> bool {
    check.starts_with("[ERROR ImagePull]")
}

fn ends_failure(line: &str) -> bool {
    line.contains(PHASE) || is_trailer(line)
}

fn is_trailer(line: &str) -> bool {
    line.starts_with("To see the stack trace of this error")
        || line == "no stack trace"
        || line == log::STACK_TRACE
}

/// The error as one line. Before 1.34, `--v=5` prints its layers apart, the innermost first and the phase last.
fn words_of(error: &[String], before: &[String]) -> String {
    let lines = error.iter().map(|line| line.trim()).filter(|line| !line.contains("If you know what"));
    let mut words = lines.collect::<Vec<_>>().join(" ");
    if words.starts_with(PHASE) && !words.contains(':') {
        let layers = before.iter().rev().filter(|line| !is_trailer(line));
        let layers = layers.take_while(|line| !regex!(r"^([ \[]|[IWE][0-9]{4} )").is_match(line));
        words.extend(layers.take(4).map(|layer| format!(": {layer}")));
    }
    words.trim_start_matches("error: ").to_owned()
}

/// The lines of the error, given the line that names its phase or the trailer that follows it.
fn error_around(lines: &[String], at: usize) -> &[String] {
    let continues = |line: &String| line.starts_with([' ', '\t', ',', '-', '[', ']']);
    if lines[at].contains(PHASE) {
        let rest = &lines[at + 1..lines.len().min(at + REACH)];
        let length = rest.iter().position(|line| is_trailer(line));
        let length = length.unwrap_or_else(|| rest.iter().take_while(|line| continues(line)).count());
        return &lines[at..=at + length];
    }
    let before = &lines[at.saturating_sub(8)..at];
    let start = before.iter().rposition(|line| line.starts_with("error: "));
    &before[start.or_else(|| before.iter().rposition(|line| !continues(line))).unwrap_or(0)..]
}

fn classify(phase: &str, words: &str) -> Cause {
    let token = regex!(
        r"jws signature|token id .* is invalid|bootstrap token|invalid token|token.* expired|unauthorized|provide credentials"
    );
    let certificates = regex!(r"x509:|tls: |public keys|cluster ca |certificate|cacerthash|ca\.(crt|key)");
    let network = regex!(
        r"(?x) dial\ tcp | connection\ (refused|reset) | no\ route\ to | i/o\ timeout | deadline | no\ such\ host
        | unreachable | client\.timeout | handshake\ timeout | validate\ the\ identity | :\ eof"
    );
    let config =
        regex!(r"config|yaml|json|unmarshal|invalid|unknown|required|version|not a valid|flag|api spec");

    match phase {
        _ if regex!("a node with name .* already exists").is_match(words) => Cause::NodeNameTaken,
        _ if words.contains("failed to pull image") => Cause::KubeadmImagePullFailed,
        _ if words.contains("default route") || words.contains("unable to select an ip") => {
            Cause::NetworkConfigInvalid
        }
        _ if regex!("unable to add a new control plane instance|only supports deploying").is_match(words) => {
            Cause::KubeadmConfigInvalid
        }
        _ if phase.contains("etcd") || words.contains("etcdserver:") => Cause::KubeadmEtcdFailed,
        _ if phase.starts_with("certs") || phase.ends_with("certs") => Cause::KubeadmCertificatesFailed,
        "" | "preflight" | "kubelet-start" | "kubelet-wait-bootstrap" if token.is_match(words) => {
            Cause::KubeadmTokenRejected
        }
        "" if config.is_match(words) => Cause::KubeadmConfigInvalid,
        _ if phase.contains("kubelet") => Cause::KubeadmKubeletFailed,
        "wait-control-plane" if words.contains("kubelet") => Cause::KubeadmKubeletFailed,
        _ if phase.contains("wait-control-plane") => Cause::KubeadmControlPlaneFailed,
        _ if certificates.is_match(words) => Cause::KubeadmCertificatesFailed,
        "preflight" if words.contains("runtime") => Cause::KubeadmPreflightFailed,
        _ if network.is_match(words) => Cause::KubeadmEndpointUnreachable,
        "preflight" => Cause::KubeadmPreflightFailed,
        _ => Cause::KubeadmFailed,
    }
}

/// The line on which the shell says that it cannot start kubeadm, as dash, bash, busybox, `sudo` and `env` word it.
pub(super) fn line_of_missing(lines: &[String]) -> Option<usize> {
    let pattern = regex!(
        r"(?x) [\ /'‘]kubeadm['’]?:\ ((command\ )?not\ found|No\ such\ file|Permission\ denied|Exec\ format|cannot\ execute)"
    );
    lines
        .iter()
        .position(|line| pattern.is_match(line) && regex!(r"[0-9]: |^(sudo|env|.*sh): ").is_match(line))
}

fn not_started(lines: &[String]) -> Option<Finding> {
    let line = &lines[line_of_missing(lines)?];
    Some(Finding::new(Cause::KubeadmNotFound, line.trim()).log(log::excerpt(lines)))
}
