//! The recordings as other images would have logged them, and the mend that each is given.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::corpus::{Recording, recording, recordings};

const LOG: &str = "/var/log/cloud-init-output.log";

/// `{}` stands for the line, and `SS` for a number that changes from line to line.
const DECORATIONS: [&str; 9] = [
    "[2026-02-09 08:30:SS] {}",
    "2026-02-09T08:30:SS.123456+01:00 {}",
    "Feb 09 08:30:SS node-1 cloud-init[6SS]: {}",
    "[   1SS.201337] cloud-init[640]: {}",
    "\x1b[1;31m{}\x1b[0m",
    "{}\r",
    "\r\x1b[K{}",
    "node-1 +SSs | {}",
    "@4000000065c5e2SSaSSb2c3d {}",
];

fn decorate(recording: &mut Recording, decoration: &str) {
    let Some(log) = recording.file(LOG) else { return };
    let line =
        |(number, line)| decoration.replace("SS", &format!("{:02}", number % 60)).replace("{}", line) + "\n";
    *log = log.lines().enumerate().map(line).collect();
}

#[test]
fn no_decoration_changes_the_report_on_any_recording() {
    for decoration in DECORATIONS {
        for mut recording in recordings() {
            let plain = recording.report();
            decorate(&mut recording, decoration);
            assert_eq!(recording.report(), plain, "{} as {decoration:?}", recording.path.display());
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn nor_does_any_prefix_on_top_of_any_of_them(
        first in prop::sample::select(&DECORATIONS[..6]),
        prefix in "[a-z(<#]{1,8}[ .:-]?(SS)?[]|>:)] ?",
    ) {
        for mut recording in recordings() {
            let plain = recording.report();
            decorate(&mut recording, first);
            decorate(&mut recording, &format!("{prefix}{{}}"));
            prop_assert_eq!(recording.report(), plain, "{}", recording.path.display());
        }
    }
}

#[test]
fn the_hint_names_the_mend_for_this_failure() {
    for (scenario, mend) in [
        ("apt-key-missing", "signing key"),
        ("apt-lock-held", "DPkg::Lock::Timeout"),
        ("apt-no-dns", "DNS"),
        ("apt-unmet-dependency", "dependency"),
        ("apt-version-missing", "that version"),
        ("no-dns", "DNS"),
        ("node-name-taken", "kubectl delete node"),
        ("stamped-check-fails", "net.ipv4.ip_forward=1"),
        ("stamped-join-leftovers", "kubeadm reset"),
        ("wrong-ca-hash", "caCertHashes"),
        ("endpoint-never-up", "kube-vip"),
        ("image-not-found", "imageRepository"),
        ("wrong-cgroup-driver", "same cgroup driver"),
        ("disk-full-at-pull", "rootDisk.size"),
        ("clock-behind", "clock"),
        ("api-server-flag-unknown", "extraArgs"),
        ("kubelet-label-refused", "node-labels"),
    ] {
        let report = recording(scenario).report();
        assert!(report.hint.as_ref().is_some_and(|hint| hint.contains(mend)), "{scenario}: {report:#?}");
    }
}

/// These guests had no crash report, but the journal and the containers' logs that it is made of were recorded.
#[test]
fn a_crash_report_puts_the_reason_first() {
    for (scenario, reason) in [
        ("control-plane-never-healthy", "kube-apiserver: unknown flag: --cloud-provider; kubeadm: "),
        ("kubelet-will-not-start", "kubelet: failed to validate kubelet flags: unknown 'kubernetes.io'"),
        ("endpoint-never-up", "kubeadm: error execution phase upload-config"),
    ] {
        let mut recording = recording(scenario);
        let crashes =
            format!("==> kubelet <==\n{}{}", recording.output_of("journalctl"), recording.output_of("tail"));
        *recording.file("/run/capve-crash-report.log") = Some(crashes);
        let report = recording.report();
        assert_eq!((report.verdict, report.cause), recording.expected(), "{report:#?}");
        assert!(report.message.starts_with(reason), "{report:#?}");
    }
}
