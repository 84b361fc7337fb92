//! Finds why the kubelet or a control-plane container does not run. kubeadm only knows that it waited in vain.
//!
//! The seed's `crash-report.sh` leaves the ends of their logs in one file, each under a line `==> NAME <==`.

use super::finding::Finding;
use super::{hints, lines};
use crate::api::report::Cause;

/// etcd comes first, since the API server fails for want of it, and the others for want of the API server.
const CONTROL_PLANE: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

pub(super) struct Crashes {
    /// Each log with the name of its unit or container.
    logs: Vec<(String, Vec<String>)>,
}

impl Crashes {
    pub fn parse(text: &str) -> Self {
        let mut logs: Vec<(String, Vec<String>)> = Vec::new();
        for line in lines::plain(text) {
            // A container's log is named POD_NAMESPACE_CONTAINER-ID.log.
            match (regex!(r"^==> (?:.*_(.+)-[0-9a-f]+\.log|(.+)) <==$").captures(&line), logs.last_mut()) {
                (Some(name), _) => {
                    logs.extend(name.get(1).or(name.get(2)).map(|name| (name.as_str().into(), Vec::new())));
                }
                (None, Some((_, log))) => log.push(line),
                (None, None) => {}
            }
        }
        Self { logs }
    }

    /// Puts the reason in front of what kubeadm said, if these logs have one.
    pub fn explain(&self, mut kubeadm: Finding) -> Finding {
        let crashed = |name: &'static str| Some((name, self.last_words(name)?));
        let reason = match kubeadm.cause {
            Some(Cause::KubeadmKubeletFailed) => {
                let crash = crashed("containerd").or_else(|| crashed("kubelet"));
                crash.or_else(|| Some(("kubelet", self.node_refused()?)))
            }
            Some(Cause::KubeadmControlPlaneFailed | Cause::KubeadmEtcdFailed) => {
                let is_suspect =
                    |name: &&str| CONTROL_PLANE[..2].contains(name) || kubeadm.message.contains(name);
                let crash = CONTROL_PLANE.into_iter().filter(is_suspect).find_map(crashed);
                crash.or_else(|| Some(("kubelet", self.pod_not_started()?))).or_else(|| crashed("kubelet"))
            }
            Some(Cause::KubeadmEndpointUnreachable) => crashed("kube-vip"),
            Some(Cause::KubeadmPreflightFailed) if kubeadm.message.contains("runtime") => {
                crashed("containerd")
            }
            _ => None,
        };
        let Some((name, words)) = reason else { return kubeadm };
        let line = format!("{name}: {words}");
        kubeadm.message = format!("{line}; {}", kubeadm.message);
        kubeadm.hint(hints::for_words(&words)).log([line])
    }

    /// The error with which the program last ended, unless it has started well since.
    fn last_words(&self, name: &str) -> Option<String> {
        let fatal = regex!(
            r#"(?x) "command\ failed" | ^F[0-9]{4}\  | ^(Error|panic|containerd):\  | "level":"fatal" | level=fatal
            | "Failed\ to\ start\ ContainerManager" | flag\ provided\ but\ not\ defined | ^invalid\ value\ .*\ for\ flag
            | Failed\ at\ step\ EXEC | ^exec\ .*:\ "#
        );
        // The kubelet restarts for want of this file until kubeadm has written it.
        let is_early = regex!(r"/var/lib/kubelet/config\.yaml: no such file");
        self.logs_of(name).find_map(|log| {
            let has_started =
                |line: &String| regex!(r#"successfully booted|"Started kubelet""#).is_match(line);
            let at = log
                .iter()
                .rposition(|line| has_started(line) || fatal.is_match(line) && !is_early.is_match(line));
            let at = at.filter(|at| !has_started(&log[*at]))?;
            // klog prints an error of several lines between `err=<` and `>`.
            Some(gist(log.get(at + 1).filter(|_| log[at].ends_with("=<")).unwrap_or(&log[at])))
        })
    }

    /// Why the kubelet could not start a static Pod at all, in which case no container has a log.
    fn pod_not_started(&self) -> Option<String> {
        let refusal = regex!(r#""Error syncing pod|"Could not process manifest file""#);
        let is_wait = regex!(r"CrashLoopBackOff|network is not ready");
        let line =
            self.logs_of("kubelet").flatten().rfind(|line| refusal.is_match(line) && !is_wait.is_match(line));
        line.map(|line| gist(line))
    }

    /// Why the API server will not have the Node of a kubelet that runs.
    fn node_refused(&self) -> Option<String> {
        let refusal = regex!(r#""Unable to register node.* is (forbidden|invalid)"#);
        self.logs_of("kubelet").flatten().rfind(|line| refusal.is_match(line)).map(|line| gist(line))
    }

    fn logs_of<'a>(&'a self, name: &'a str) -> impl DoubleEndedIterator<Item = &'a Vec<String>> {
        self.logs.iter().filter(move |(other, _)| other == name).map(|(_, log)| log)
    }
}

/// A line of klog or of etcd without its time, source and fields.
fn gist(line: &str) -> String {
    if let Ok(entry) = serde_json::from_str::<serde_json::Value>(line) {
        return ["msg", "error"]
            .map(|key| entry[key].as_str())
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(": ");
    }
    let error = regex!(r#" err="((?:[^"\\]|\\.)*)""#).captures(line).and_then(|found| found.get(1));
    let words = error.map_or(line, |error| error.as_str());
    let words = regex!(r"^\s*([EF][0-9]{4} [^\]]*\] |Error: |containerd: )?").replace(words, "");
    // The runtime's error is the last of several that wrap each other.
    let words = words.rsplit(" desc = ").next().unwrap_or_default();
    words.replace('\\', "").trim_end_matches('"').to_owned()
}
