//! Guests that look failed and may be healthy, and guests that are not cloud-init with kubeadm.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::*;
use Cause::*;
use Verdict::*;

const PLAIN_DATA: &str = "#cloud-config\nhostname: k3s-1\n";

#[test]
fn a_file_that_cannot_be_read_is_not_absent() {
    let failed = || GuestError::Failed("Permission denied".into());
    expect(
        Fake::finished(PREFLIGHT).failing(File::Sentinel, failed()).report(),
        Pending,
        AgentFailed,
        "denied",
    );
    let gone = Fake::finished(PREFLIGHT).failing(File::Log, GuestError::Silent("timeout".into()));
    expect(gone.report(), Pending, AgentUnreachable, "timeout");
    expect(
        gone.report_on(KUBEADM_DATA, |subject| subject.node_joined = true),
        Unknown,
        AgentUnreachable,
        "timeout",
    );
    let blind = Fake::rebooted("").failing(File::Log, failed()).failing(File::Semaphore, failed());
    expect(blind.report(), Unknown, EvidenceLost, "");
}

#[test]
fn a_reboot_in_the_middle_of_a_look() {
    struct Rebooting(Fake, AtomicBool);
    impl Guest for Rebooting {
        async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, GuestError> {
            if self.1.swap(true, Relaxed) && path.starts_with("/run") {
                Ok(None)
            } else {
                self.0.read(path).await
            }
        }
    }
    let guest = Rebooting(Fake::finished("").with(File::Sentinel, ""), AtomicBool::new(false));
    expect(report(&guest, KUBEADM_DATA, |_| {}), Pending, AgentUnreachable, "restarted");
}

#[test]
fn nothing_in_an_earlier_boot_is_proof_of_failure() {
    expect(Fake::rebooted(PREFLIGHT).report(), Unknown, KubeadmPreflightFailed, "in an earlier boot");
    expect(Fake::finished("").with(File::Log, boot(6, "", "")).report(), Unknown, EvidenceLost, "");
    let clock_set_back = Fake::finished("").with(File::Log, boot(5, "", "ok") + &boot(5, "", ""));
    expect(clock_set_back.report(), Unknown, EvidenceLost, "");
}

#[test]
fn an_earlier_success_counts_only_under_our_own_instance_id() {
    let guest = Fake::rebooted(JOINED);
    expect(guest.report(), Unknown, EvidenceLost, "");
    expect(
        guest.report_on(KUBEADM_DATA, |subject| subject.instance_id = Some("ours")),
        Succeeded,
        None,
        "earlier boot",
    );
    expect(
        guest.report_on(KUBEADM_DATA, |subject| subject.instance_id = Some("new")),
        Unknown,
        StaleTemplate,
        "ours",
    );
}

#[test]
fn a_template_is_proved_stale_only_by_a_machine_too_young_for_two_boots() {
    for (seconds, verdict) in [(0, Unknown), (60, Failed), (110, Unknown), (86_400, Unknown)] {
        let age = Some(Duration::from_secs(seconds));
        assert_eq!(
            Fake::rebooted("ok").report_on(KUBEADM_DATA, |subject| subject.running_for = age).verdict,
            verdict
        );
    }
}

#[test]
fn what_ran_under_our_instance_id_is_never_a_templates() {
    let report = Fake::rebooted("ok").report_on(KUBEADM_DATA, |subject| {
        (subject.instance_id, subject.running_for) = (Some("ours"), Some(Duration::from_secs(60)));
    });
    expect(report, Unknown, EvidenceLost, "");
}

#[test]
fn a_templates_old_log_does_not_hide_a_failure() {
    let guest =
        Fake::finished("").with(File::Log, boot(1, "", "building the image") + &boot(5, "", PREFLIGHT));
    expect(guest.report(), Failed, KubeadmPreflightFailed, "Port 10250");
}

#[test]
fn a_node_that_cloud_init_has_forgotten() {
    let log = |now| boot(4, "", JOINED) + &boot(5, "", now);
    let no_seed = r#"{"v1": {"datasource": "DataSourceNone", "errors": []}}"#;
    expect(
        Fake::finished("").with(File::Log, log("")).with(File::Result, no_seed).report(),
        Unknown,
        SeedNotFound,
        "",
    );
    let run_again = Fake::finished("").with(File::Log, log(PREFLIGHT)).with(File::Placeholder, "");
    expect(run_again.report(), Unknown, KubeadmPreflightFailed, "");
}

#[test]
fn cloud_init_switched_off_after_its_work() {
    let guest =
        Fake::finished(JOINED).without(File::Result).without(File::Status).with(File::DisabledByHand, "");
    expect(
        guest.report_on(KUBEADM_DATA, |subject| subject.instance_id = Some("ours")),
        Unknown,
        CloudInitDisabled,
        "",
    );
    expect(
        guest.report_on(KUBEADM_DATA, |subject| subject.instance_id = Some("new")),
        Failed,
        CloudInitDisabled,
        "",
    );
}

#[test]
fn an_error_proves_nothing_while_the_commands_may_retry() {
    expect(Fake::running(PREFLIGHT).report(), Pending, KubeadmPreflightFailed, "still running");
    let retrying = Fake::running(&format!("{PREFLIGHT}\n[preflight] Running pre-flight checks"));
    expect(retrying.report(), Pending, StillRunning, "Running pre-flight checks");
    expect(retrying.with(File::Uptime, "4000.0 1.0").report(), Pending, BootstrapHung, "");
    expect(Fake::running("rm: No space left on device").report(), Pending, StillRunning, "");
}

#[test]
fn a_shutdown_makes_cloud_init_write_its_result_early() {
    let guest = Fake::finished("upgrading").errors(&["sys.exit(1) called"]);
    expect(guest.report(), Unknown, RebootedDuringBootstrap, "upgrading");
}

#[test]
fn kubeadms_own_word_outweighs_a_missing_sentinel() {
    expect(
        Fake::finished(&format!("{PREFLIGHT}\n{JOINED}")).errors(&[COMMANDS_FAILED]).report(),
        Succeeded,
        None,
        "",
    );
    expect(Fake::finished(&format!("{JOINED}\n{PREFLIGHT}")).report(), Failed, KubeadmPreflightFailed, "");
}

#[test]
fn a_command_that_failed_before_a_good_join_is_a_warning() {
    let report = Fake::finished("modprobe: FATAL: Module nope not found").with(File::Sentinel, "").report();
    assert_eq!(report.warnings, ["a command printed: modprobe: FATAL: Module nope not found"]);
    expect(report, Succeeded, None, "");
}

#[test]
fn a_node_overrules_a_missing_sentinel_but_not_kubeadms_error() {
    let with_node =
        |output| Fake::finished(output).report_on(KUBEADM_DATA, |subject| subject.node_joined = true);
    expect(with_node(""), Unknown, SentinelMissing, "");
    expect(with_node(PREFLIGHT), Failed, KubeadmPreflightFailed, "");
}

#[test]
fn a_sentinel_that_is_written_in_the_background_may_come_later() {
    let unit = "#cloud-config\nwrite_files:\n- content: |\n    \
                ExecStart=sh -c 'kubeadm join && touch /run/cluster-api/bootstrap-success.complete'\n";
    for data in [unit, &KUBEADM_DATA.replace("complete", "complete &")] {
        expect(Fake::finished("").report_on(data, |_| {}), Pending, SentinelMissing, "");
    }
}

#[test]
fn without_a_sentinel_cloud_init_decides() {
    for data in [PLAIN_DATA, ""] {
        expect(Fake::finished("").report_on(data, |_| {}), Succeeded, None, "without errors");
        expect(
            Fake::finished("boom").errors(&[COMMANDS_FAILED]).report_on(data, |_| {}),
            Failed,
            CommandFailed,
            "boom",
        );
    }
    expect(Fake::rebooted("").report_on(PLAIN_DATA, |_| {}), Succeeded, None, "earlier boot");
    expect(
        Fake::finished("").with(File::Placeholder, "").report_on("", |_| {}),
        Unknown,
        SentinelMissing,
        "",
    );
}

#[test]
fn for_services_that_retry_the_node_decides() {
    for command in
        ["curl -sfL https://get.k3s.io | sh", "systemctl start rke2-agent.service", "k0s install worker"]
    {
        let data = format!(
            "#cloud-config\nruncmd:\n- {command}\n- touch /run/cluster-api/bootstrap-success.complete\n"
        );
        let quiet = Fake::finished("").with(File::Sentinel, "");
        let noisy = Fake::finished("Job for it.service failed").errors(&[COMMANDS_FAILED]);
        expect(
            quiet.report_on(&data, |subject| subject.running_for = Some(Duration::ZERO)),
            Pending,
            None,
            "only a Node",
        );
        expect(quiet.report_on(&data, |subject| subject.overdue = true), Unknown, NodeNotJoined, "");
        expect(
            noisy.report_on(&data, |subject| subject.overdue = true),
            Unknown,
            ServiceFailed,
            "it.service failed",
        );
        expect(noisy.report_on(&data, |subject| subject.node_joined = true), Succeeded, None, "has joined");
        assert_eq!(
            Payload::new(&gzip(data.as_bytes())).distribution(),
            Payload::new(data.as_bytes()).distribution()
        );
    }
    let unseen_data =
        Fake::finished("Failed to start rke2-agent.service: Unit not found.").with(File::Sentinel, "");
    expect(unseen_data.report_on("", |_| {}), Unknown, ServiceFailed, "Unit not found");
}

#[test]
fn guests_without_cloud_init() {
    let ignition = r#"{"ignition": {}, "source": "data:,kubeadm%20join%20%3E%20%2Frun%2Fcluster-api%2Fbootstrap-success.complete"}"#;
    let windows = &format!("{KUBEADM_DATA}  - powershell C:/k/finish.ps1\n");
    for (data, sentinel) in [(ignition, File::Sentinel), (windows, File::WindowsSentinel)] {
        expect(Fake::default().report_on(data, |_| {}), Pending, None, "waiting");
        expect(Fake::default().report_on(data, |subject| subject.node_joined = true), Unknown, None, "");
        expect(
            Fake::default().report_on(data, |subject| subject.overdue = true),
            Unknown,
            SentinelMissing,
            "",
        );
        expect(Fake::default().with(sentinel, "").report_on(data, |_| {}), Succeeded, None, "");
    }
    expect(Fake::finished("").report_on(ignition, |_| {}), Pending, UserDataNotRecognized, "runs cloud-init");
    expect(Fake::default().report_on("version: v1alpha1\nmachine: {}\n", |_| {}), Unknown, None, "Talos");
    expect(
        Fake::default().report_on(KUBEADM_DATA, |subject| subject.node_joined = true),
        Unknown,
        CloudInitNotRun,
        "",
    );
}

fn in_controller(subject: &mut Subject<'_>) {
    (subject.instance_id, subject.running_for) = (Some("ours"), Some(Duration::from_secs(60)));
}

fn warned(warning: &str, output: &str) -> Fake {
    let status = json!({"v1": {"init": {"recoverable_errors": {"WARNING": [warning]}}}});
    Fake::finished(output).with(File::Status, status.to_string())
}

#[test]
fn a_part_that_cloud_init_dropped_proves_nothing_of_the_rest() {
    let data = "#cloud-config\nruncmd:\n  - curl https://example.com/join.sh | sh\n";
    for warning in [
        "Unhandled unknown content-type (text/foo) userdata: 'x'",
        "Unhandled non-multipart (text/x-not-multipart) userdata: 'x'",
    ] {
        assert_ne!(warned(warning, "joining").report_on(data, in_controller).verdict, Failed);
    }
}

#[test]
fn without_a_sentinel_a_side_issue_fails_no_machine() {
    let script = "#cloud-config\nruncmd:\n  - curl https://example.com/join.sh | sh\n";
    let no_ntp = Fake::finished("joining").errors(&["('ntp', RuntimeError('No template found'))"]);
    expect(no_ntp.report_on(script, in_controller), Unknown, CloudInitModuleFailed, "ntp");

    let quiet =
        "#cloud-config\nruncmd:\n  - kubeadm version || install\n  - kubeadm join >/var/log/join 2>&1\n";
    let installed_late = Fake::finished("/var/lib/cloud/instance/scripts/runcmd: 2: kubeadm: not found");
    expect(installed_late.report_on(quiet, in_controller), Unknown, KubeadmNotFound, "not found");
    expect(Fake::finished("").report_on(quiet, in_controller), Pending, None, "only a Node");
}

#[test]
fn commands_that_skip_a_join_made_in_an_earlier_boot_are_no_failure() {
    let log = boot(4, "", "This node has joined the cluster:") + &boot(5, "", "");
    assert_eq!(Fake::finished("").with(File::Log, log).report().verdict, Unknown);
}

#[test]
fn a_node_that_renamed_itself_and_rebooted_is_no_stale_template() {
    let guest =
        Fake::rebooted("SHA256:abc root@old\nThis node has joined the cluster:").with(File::Hostname, "new");
    expect(
        guest.report_on(KUBEADM_DATA, |subject| subject.instance_id = Some("ours")),
        Succeeded,
        None,
        "earlier boot",
    );
}

#[test]
fn a_module_that_failed_is_not_forgotten_in_a_reboot() {
    let warning =
        "2026-12-25 05:00:10,000 - util.py[WARNING]: Running module write_files (<module 'x'>) failed";
    expect(
        Fake::rebooted(warning).report_on(PLAIN_DATA, |_| {}),
        Unknown,
        CloudInitModuleFailed,
        "write_files",
    );
}

#[test]
fn a_node_does_not_overrule_a_guest_that_missed_one_call() {
    static HEARD: Witness =
        Witness { boot_id: Some(String::new()), troubled: false, jammed: false, waits_for_log: 0 };
    let busy = Fake::running("").failing(File::Result, GuestError::Silent("timeout".into()));
    for (overdue, verdict) in [(false, Pending), (true, Unknown)] {
        let report = busy.report_on(KUBEADM_DATA, |subject| {
            (subject.witness, subject.node_joined, subject.overdue) = (&HEARD, true, overdue);
        });
        assert_eq!(report.verdict, verdict);
    }
}

#[test]
fn a_manifest_for_windows_nodes_makes_no_windows_guest() {
    let manifest =
        "write_files:\n-   path: /etc/ds.yaml\n    content: |\n      path: C:\\k\n      url: npipe:////x\n";
    assert_eq!(Payload::new(format!("#cloud-config\n{manifest}").as_bytes()).format(), Format::CloudInit);
}

#[test]
fn a_phase_that_is_run_by_itself_and_fails_undoes_no_success() {
    let data = "#cloud-config\nruncmd:\n  - kubeadm join\n  - kubeadm init phase addon coredns || true\n";
    let verdict = |after: &str| Fake::finished(&format!("{JOINED}\n{after}")).report_on(data, |_| {}).verdict;
    assert_eq!(
        verdict(&format!("error execution phase addon/coredns: refused\n{TRAILER}")),
        Verdict::Succeeded
    );
    assert_eq!(verdict(&format!("[reset] Stopping the kubelet service\n{PREFLIGHT}")), Verdict::Failed);
}
