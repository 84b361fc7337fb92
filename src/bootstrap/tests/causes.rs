//! Each failure is given its root cause, in the guest's words.

use super::*;
use Cause::*;
use Verdict::Failed;

#[test]
fn kubeadm_errors_with_and_without_the_prefix_of_1_34() {
    let identity = "error execution phase preflight: couldn't validate the identity of the API Server";
    for (cause, error) in [
        (KubeadmConfigInvalid, r#"your configuration file uses an old API spec: "kubeadm.k8s.io/v1beta2""#),
        (KubeadmConfigInvalid, "json: cannot unmarshal object into Go struct field NodeRegistrationOptions"),
        (
            KubeadmConfigInvalid,
            r#"[discovery.bootstrapToken.apiServerEndpoint: Invalid value: "x": missing port]"#,
        ),
        (KubeadmConfigInvalid, "unknown flag: --bogus"),
        (
            KubeadmTokenRejected,
            r#"discovery.bootstrapToken.token: Invalid value: "": the bootstrap token is invalid"#,
        ),
        (
            KubeadmTokenRejected,
            &format!(r#"{identity}: could not find a JWS signature for token ID "abcdef""#),
        ),
        (
            KubeadmTokenRejected,
            "error execution phase preflight: unable to fetch the ConfigMap: Unauthorized",
        ),
        (
            KubeadmCertificatesFailed,
            &format!("{identity}: cluster CA found in cluster-info ConfigMap is invalid"),
        ),
        (
            KubeadmCertificatesFailed,
            &format!("{identity}: x509: certificate has expired or is not yet valid"),
        ),
        (KubeadmCertificatesFailed, "error execution phase certs/apiserver: couldn't load CA certificate ca"),
        (KubeadmEndpointUnreachable, &format!("{identity}: dial tcp: lookup api.example.com: no such host")),
        (KubeadmEndpointUnreachable, &format!("{identity}: client rate limiter Wait returned an error")),
        (
            KubeadmEndpointUnreachable,
            "error execution phase upload-config/kubeadm: context deadline exceeded",
        ),
        (KubeadmKubeletFailed, "error execution phase kubelet-start: timed out waiting for the condition"),
        (
            KubeadmKubeletFailed,
            "error execution phase wait-control-plane: failed while waiting for the kubelet to start",
        ),
        (
            KubeadmControlPlaneFailed,
            "error execution phase wait-control-plane: couldn't initialize a Kubernetes cluster",
        ),
        (
            KubeadmEtcdFailed,
            "error execution phase check-etcd: etcd cluster is not healthy: context deadline exceeded",
        ),
        (KubeadmPreflightFailed, "error execution phase preflight: failed to create new CRI runtime service"),
        (KubeadmImagePullFailed, r#"failed to pull image "example.com/pause:3.10": not found"#),
        (NetworkConfigInvalid, "unable to select an IP from default routes."),
        (KubeadmFailed, "error execution phase addon/newfangled: something never seen before"),
    ] {
        for prefix in ["", "error: "] {
            let output = format!(
                "preparing\n[preflight] Running pre-flight checks\n{prefix}{error}\n{TRAILER}\nall done"
            );
            expect(Fake::finished(&output).report(), Failed, cause, error);
        }
    }
}

#[test]
fn errors_that_span_lines() {
    expect(
        Fake::finished(PREFLIGHT).report(),
        Failed,
        KubeadmPreflightFailed,
        "[ERROR Port-10250]: Port 10250 is in use",
    );
    let pull = PREFLIGHT
        .replace("Port-10250]: Port 10250 is in use", "ImagePull]: failed to pull image x\n, error: exit 1");
    expect(Fake::finished(&pull).report(), Failed, KubeadmImagePullFailed, "failed to pull image x");
    let kubelet = format!(
        "[kubelet-check] It seems like the kubelet isn't running or healthy.\nUnfortunately, an error has occurred:\n\
         error execution phase wait-control-plane: couldn't initialize a Kubernetes cluster\n{TRAILER}"
    );
    expect(Fake::finished(&kubelet).report(), Failed, KubeadmKubeletFailed, "kubelet isn't running");
    let shared = format!(
        "error execution phase preflight: \nOne or more conditions for hosting a new control plane instance is not \
         satisfied.\n\nfailure loading certificate for CA: open /etc/kubernetes/pki/ca.crt\n\n{TRAILER}"
    );
    expect(
        Fake::finished(&shared).report(),
        Failed,
        KubeadmCertificatesFailed,
        "failure loading certificate for CA",
    );
}

#[test]
fn verbose_errors_end_in_a_stack_trace() {
    let trace = "k8s.io/kubernetes/cmd/kubeadm/app.Run\n\tk8s.io/kubernetes/cmd/kubeadm/app/kubeadm.go:52\n\
                 runtime.goexit\n\truntime/asm_amd64.s:1695";
    let layered = format!(
        "I1225 05:00:21.000000 1 token.go:79] [discovery] Retrying\ndial tcp 192.0.2.1:6443: i/o timeout\n\
         couldn't validate the identity of the API Server\n{trace}\nerror execution phase preflight\n{trace}"
    );
    let words =
        "preflight: couldn't validate the identity of the API Server: dial tcp 192.0.2.1:6443: i/o timeout";
    expect(Fake::finished(&layered).report(), Failed, KubeadmEndpointUnreachable, words);
    for ending in [trace, "no stack trace"] {
        let output = format!("error: unknown flag: --bogus\n{ending}\nall done");
        expect(Fake::finished(&output).report(), Failed, KubeadmConfigInvalid, "unknown flag: --bogus");
    }
}

#[test]
fn the_first_of_several_attempts_is_the_cause() {
    let output = format!("error execution phase kubelet-start: timed out\n{TRAILER}\n{PREFLIGHT}");
    expect(Fake::finished(&output).report(), Failed, KubeadmKubeletFailed, "timed out");
}

#[test]
fn every_shell_says_that_kubeadm_is_missing() {
    for line in [
        "/var/lib/cloud/instance/scripts/runcmd: line 3: kubeadm: command not found",
        "/var/lib/cloud/instance/scripts/runcmd: 3: /opt/bin/kubeadm: Permission denied",
        "/var/lib/cloud/instance/scripts/runcmd: line 3: /usr/bin/kubeadm: cannot execute binary file",
        "sudo: kubeadm: command not found",
    ] {
        expect(Fake::finished(line).report(), Failed, KubeadmNotFound, line);
    }
    let bystander = "cp: cannot stat '/opt/kubeadm': No such file or directory";
    expect(Fake::finished(bystander).report(), Failed, CommandFailed, bystander);
}

#[test]
fn data_that_cloud_init_drops_with_a_warning() {
    for (cause, text) in [
        (UserDataNotRecognized, "Unhandled non-multipart (text/x-not-multipart) userdata"),
        (
            UserDataNotRecognized,
            "Ignoring jinja template for part-001. Could not find supported sub-handler for type None",
        ),
        (TemplateError, "Ignoring jinja template for part-001: 'dict object' has no attribute 'nope'"),
        (
            TemplateError,
            "Failed calling handler JinjaTemplatePartHandler: [['text/jinja2']] with frequency once",
        ),
    ] {
        let log = boot(5, &warning(text), "");
        for file in [File::Log, File::DebugLog] {
            let guest = Fake::finished("").without(File::Log).with(file, &log);
            expect(guest.report(), Failed, cause, text);
            expect(guest.report_on("", |_| {}), Failed, cause, text);
        }
    }
}

#[test]
fn an_earlier_error_is_the_cause_only_if_it_explains_the_later_one() {
    let packages = r#"('package_update_upgrade_install', ProcessExecutionError("Unexpected error.\nExit code: 100\nReason: -"))"#;
    let guest = Fake::finished("E: Unable to locate package kubeadm\nruncmd: 2: kubeadm: not found");
    expect(
        guest.errors(&[packages, COMMANDS_FAILED]).report(),
        Failed,
        CloudInitModuleFailed,
        "100: E: Unable to locate",
    );

    let unreachable = format!("error execution phase preflight: dial tcp: network is unreachable\n{TRAILER}");
    let guest = Fake::finished(&unreachable).errors(&["Not all expected physical devices present: {'aa'}"]);
    expect(guest.report(), Failed, NetworkConfigInvalid, "physical devices");

    let name = format!("nodeRegistration.name: Invalid value: \"ci_missing_jinja_var/nope\"\n{TRAILER}");
    let log =
        boot(5, &warning("Could not render jinja template variables in file 'part-001': 'nope'"), &name);
    expect(Fake::finished("").with(File::Log, log).report(), Failed, TemplateError, "'nope'");

    let report = Fake::finished(PREFLIGHT).errors(&["('ntp', RuntimeError('no client'))"]).report();
    assert_eq!(report.warnings, ["cloud-init module ntp failed: no client"]);
    expect(report, Failed, KubeadmPreflightFailed, "Port 10250");
}

#[test]
fn a_stage_that_crashes() {
    let crash = |frame| Fake::finished("").with(File::Log, boot(5, frame, "")).errors(&["'name'"]).report();
    expect(crash("    init.apply_network_config(bring_up=False)"), Failed, NetworkConfigInvalid, "'name'");
    expect(crash("    init.update()"), Failed, CloudInitFailed, "'name'");
}

#[test]
fn a_command_that_yaml_reads_as_a_mapping() {
    let error = r#"('runcmd', TypeError("Failed to shellify ['a', {'echo hunter2': 'x'}] into file /var/lib/cloud/instances/i/scripts/runcmd"))"#;
    let report = Fake::finished("").errors(&[error]).report_on("", |_| {});
    assert!(!format!("{report:?}").contains("hunter2"), "{report:?}");
    expect(report, Failed, UserDataRejected, "module runcmd failed: Failed to shellify");
}

#[test]
fn an_unknown_failure_gets_its_most_telling_line() {
    let guest = Fake::finished("Setting up libgpg-error-l10n\nmount: /data: can't find UUID=1\ncleaning up");
    expect(guest.errors(&[COMMANDS_FAILED]).report(), Failed, CommandFailed, "can't find UUID=1");
    expect(
        Fake::finished("Setting up libgpg-error-l10n\nbye").report(),
        Failed,
        SentinelMissing,
        "printed was: bye",
    );
}

#[test]
fn a_reboot_that_took_kubeadms_configuration() {
    let cut =
        "Cloud-init v. 24.4 running 'init-local' at Fri, 25 Dec 2026 04:00:10 +0000. Up 10.00 seconds.\n";
    let error =
        format!("unable to read config : open /run/kubeadm/join.yaml: no such file or directory\n{TRAILER}");
    let guest = Fake::finished("").with(File::Log, cut.to_owned() + &boot(5, "", &error));
    expect(guest.report(), Failed, RebootedDuringBootstrap, "removed kubeadm's configuration");
}

#[test]
fn a_full_disk_that_left_no_room_to_say_so() {
    let guest = Fake::running("filling").with(File::Placeholder, "").with(File::BootFinished, "");
    expect(guest.report(), Failed, DiskFull, "no space left on device");
}

#[test]
fn an_endpoint_that_refuses_is_named_whatever_was_said_of_the_network() {
    let error = "error execution phase preflight: couldn't validate the identity of the API Server: \
                 dial tcp 192.168.1.10:6443: connect: connection refused";
    let status =
        json!({"v1": {"init": {"recoverable_errors": {"WARNING": ["Failed to rename devices: busy"]}}}});
    let data = format!(
        "{KUBEADM_DATA}write_files:\n- path: /run/k.yaml\n  content: |\n    certSANs:\n    - 192.168.1.10\n"
    );
    let report = Fake::finished(error).with(File::Status, status.to_string()).report_on(&data, |_| {});
    expect(report, Verdict::Failed, Cause::KubeadmEndpointUnreachable, "192.168.1.10:6443");
}

#[test]
fn a_kubeadm_too_new_for_the_cluster() {
    let error = "error execution phase preflight: unable to fetch the kubeadm-config ConfigMap: this version of \
                 kubeadm only supports deploying clusters with the control plane version >= 1.33.0";
    expect(Fake::finished(error).report(), Verdict::Failed, Cause::KubeadmConfigInvalid, "only supports");
}

#[test]
fn a_disk_that_stops_cloud_init_itself_is_named_before_the_deadline() {
    let guest = Fake::running("OSError: [Errno 28] No space left on device");
    expect(guest.report(), Verdict::Pending, Cause::DiskFull, "No space left");
}
