//! The message is the first error that explains the rest, and no other.

use super::*;
use Cause::*;
use Verdict::Failed;

const MISSING: &str = "/var/lib/cloud/instance/scripts/runcmd: 9: kubeadm: not found";
const NO_DNS: &str =
    "W: Failed to fetch https://pkgs.example.org/InRelease Temporary failure resolving 'pkgs.example.org'";
const LOCKED: &str = "E: Could not get lock /var/lib/dpkg/lock-frontend. It is held by process 7 (apt)";
const NO_KEY: &str = "gpg: no valid OpenPGP data found.
W: GPG error: https://pkgs.example.org InRelease: NO_PUBKEY 0123456789ABCDEF
E: The repository 'https://pkgs.example.org InRelease' is not signed.
E: Unable to locate package kubeadm";

fn failed(output: &str) -> Report {
    Fake::finished(output).errors(&[COMMANDS_FAILED]).report()
}

/// The first line of each is the root.
#[test]
fn a_chain_of_errors_is_named_by_its_root_however_the_commands_end() {
    for (cause, hint, chain) in [
        (NameNotResolved, "DNS", format!("curl: (6) Could not resolve host: pkgs.example.org\n{NO_KEY}")),
        (DownloadFailed, "URL", format!("curl: (22) The requested URL returned error: 404\n{NO_KEY}")),
        (DownloadFailed, "clock", format!("curl: (60) SSL certificate problem: certificate is not yet valid\ncurl failed to verify the legitimacy of the server and therefore could not\n{NO_KEY}")),
        (DownloadFailed, "clock", "E: Release file for http://deb.example.org/InRelease is not valid yet (invalid for another 3h).\nE: Unable to locate package kubeadm".into()),
        (DownloadFailed, "gateway", "curl: (28) Failed to connect to dl.example.org port 443\ngzip: stdin: unexpected end of file\ntar: Child returned status 1".into()),
        (NameNotResolved, "DNS", "wget: unable to resolve host address 'dl.example.org'\nchmod: cannot access 'kubeadm': No such file or directory".into()),
        (CommandFailed, "cannot be written", format!("mkdir: cannot create directory '/etc/apt/keyrings': Read-only file system\ngpg: can't create '/etc/apt/keyrings/k.gpg': No such file or directory\ncurl: (23) Failure writing output to destination\n{NO_KEY}")),
        (PackageInstallFailed, "--batch", format!("gpg: cannot open '/dev/tty': No such device or address\n{NO_KEY}")),
        (PackageInstallFailed, "", format!("/var/lib/cloud/instance/scripts/runcmd: 3: gpg: not found\ncurl: (23) Failure writing output to destination\n{NO_KEY}")),
        (PackageInstallFailed, "name", "E: Unable to locate package kubeadmm\nE: No packages found".into()),
        (PackageInstallFailed, "lock", format!("{LOCKED}\nE: Unable to locate package kubeadm\nFailed to enable unit: Unit file kubelet.service does not exist.")),
        (NameNotResolved, "DNS", format!("{NO_DNS}\nSetting up containerd (1.7)\nE: Unable to locate package kubeadm")),
        (NameNotResolved, "DNS", "  - Curl error (6): Couldn't resolve host name for https://pkgs.example.org/repomd.xml\nError: Failed to download metadata for repo 'kubernetes': All mirrors were tried".into()),
        (DownloadFailed, "URL", "  - Status code: 403 for https://pkgs.example.org/repomd.xml (IP: 192.0.2.1)\nError: Failed to download metadata for repo 'kubernetes'".into()),
        (PackageInstallFailed, "that version", "No match for argument: kubeadm-1.34.30\nError: Unable to find a match: kubeadm-1.34.30".into()),
        (PackageInstallFailed, "dependency", "  - nothing provides cri-tools >= 1.30.0 needed by kubeadm\n(try to add '--skip-broken' to skip uninstallable packages)".into()),
        (PackageInstallFailed, "signing key", "Public key for kubeadm-1.34.3.rpm is not installed\nError: GPG check FAILED".into()),
        (NameNotResolved, "DNS", format!("{NO_DNS}\nE: Version '1.7.27-1' for 'containerd' was not found")),
        (DownloadFailed, "", "ERROR: The certificate of 'dl.example.org' is not trusted.".into()),
        (PackageInstallFailed, "mkdir -p", format!("gpg: can't create '/etc/apt/keyrings/k.gpg': No such file or directory\n{NO_KEY}")),
        (PackageInstallFailed, "dependency", " Problem: package containerd.io conflicts with runc\n(try to add '--allowerasing' to command line)".into()),
        (PackageInstallFailed, "dependency", "  - package containerd.io from docker conflicts with runc provided by runc-1.1\n(try to add '--allowerasing' to command line)".into()),
        (PackageInstallFailed, "dependency", "Problem: 1: nothing provides 'conntrack' needed by the to be installed kubelet".into()),
        (PackageInstallFailed, "signing key", "Signature verification failed for file 'repomd.xml' from repository 'k8s'.\nNo provider of 'kubeadm' found.".into()),
        (DownloadFailed, "URL", "https://pkgs.example.org/repomd.xml: [Errno 14] HTTPS Error 404 - Not Found".into()),
        (DownloadFailed, "URL", "[MIRROR] kubeadm.rpm: Curl error (28): Timeout was reached\n[FAILED] kubeadm.rpm: No more mirrors to try\nError: Error downloading packages:".into()),
        (PackageInstallFailed, "Give it -y", "Do you want to continue? [Y/n] Abort.".into()),
        (PackageInstallFailed, "unhold", "E: Held packages were changed and -y was used without --allow-change-held-packages.".into()),
        (DownloadFailed, "sync", "E: Failed to fetch http://deb.example.org/jq.deb Hash Sum mismatch\nE: Unable to fetch some archives".into()),
        (DownloadFailed, "apt-get update", "E: Failed to fetch http://deb.example.org/jq.deb 404 Not Found\nE: Unable to fetch some archives".into()),
        (PackageInstallFailed, "signing key", "OpenPGP check for package \"kubeadm\" has failed: no keys".into()),
    ] {
        let root = chain.lines().next().unwrap().trim();
        let masked = Fake::finished(&format!("{chain}\nall done")).report();
        for report in [failed(&chain), failed(&format!("{chain}\n{MISSING}")), masked] {
            assert!(report.hint.as_ref().unwrap().contains(hint) && report.message.starts_with(root), "{report:#?}");
            expect(report, Failed, cause, root);
        }
    }
}

/// The last line of each is the one to blame.
#[test]
fn an_error_that_passed_or_explains_nothing_is_not_blamed() {
    let absent = "E: Unable to locate package kubeadmm";
    for (cause, output) in [
        (PackageInstallFailed, format!("{NO_DNS}\nGet:1 https://pkgs.example.org InRelease\n{absent}")),
        (PackageInstallFailed, format!("{LOCKED}\nSetting up jq (1.7)\n{absent}")),
        (PackageInstallFailed, format!("{NO_DNS}\n{LOCKED}")),
        (PackageInstallFailed, format!("dd: error writing '/dev/sdb': No space left on device\n{absent}")),
        (
            PackageInstallFailed,
            format!("curl: (6) Could not resolve host: a\nWarning: Will retry in 1 seconds.\n{absent}"),
        ),
        (
            PackageInstallFailed,
            "[MIRROR] jq.rpm: Curl error (28): Timeout\nPublic key for jq.rpm is not installed".into(),
        ),
        (PackageInstallFailed, format!("cat: /etc/motd: No such file or directory\n{absent}")),
        (CommandFailed, format!("{NO_DNS}\nSetting up kubeadm (1.34.3)\nmount: /data: can't find UUID=1")),
        (CommandFailed, format!("{NO_DNS}\nSetting up kubeadm (1.34.3)\nsh: 4: enroll: not found")),
        (
            PackageInstallFailed,
            format!("curl: (6) Could not resolve host: stats.example.org\nSetting up jq (1.7)\n{absent}"),
        ),
        (
            PackageInstallFailed,
            format!(
                "Connecting to a|::1|:443... failed: Network is unreachable.\nConnecting to a|192.0.2.1|:443... connected.\n{absent}"
            ),
        ),
        (
            DownloadFailed,
            "curl: (7) Failed to connect to localhost\nup\ncurl: (22) The requested URL returned error: 404"
                .into(),
        ),
        (DownloadFailed, "ctr: failed to resolve reference \"example.org/tools:9\": not found".into()),
        (
            CommandFailed,
            "rm: cannot remove '/etc/a': No such file or directory\nsh: 7: /opt/join.sh: not found".into(),
        ),
        (
            KubeadmNotFound,
            format!("ctr: failed to resolve reference \"example.org/tools:9\": not found\n{MISSING}"),
        ),
        (KubeadmNotFound, format!("mkdir: cannot create directory '/opt': File exists\n{MISSING}")),
        (
            KubeadmNotFound,
            format!("sudo: unable to resolve host node-1: Name or service not known\n{MISSING}"),
        ),
        (KubeadmNotFound, format!("{NO_DNS}\nHit:1 https://pkgs.example.org InRelease\n{MISSING}")),
    ] {
        expect(failed(&output), Failed, cause, output.lines().last().unwrap());
    }
    expect(failed(&format!("{LOCKED}\n{PREFLIGHT}")), Failed, KubeadmPreflightFailed, "Port 10250");
}

#[test]
fn a_failed_install_explains_a_missing_runtime_and_a_failed_package_module() {
    let no_runtime =
        PREFLIGHT.replace("Port-10250]: Port 10250 is in use", "CRI]: container runtime is not running");
    expect(failed(&format!("{LOCKED}\n{no_runtime}")), Failed, PackageInstallFailed, LOCKED);

    let retried = format!("{LOCKED}\nSetting up containerd (1.7)");
    expect(failed(&format!("{retried}\n{no_runtime}")), Failed, KubeadmPreflightFailed, "container runtime");
    expect(failed(&format!("{retried}\ncurl: (22) error: 404\n{MISSING}")), Failed, DownloadFailed, "404");

    let packages = r#"('package_update_upgrade_install', ProcessExecutionError("Exit code: 100"))"#;
    let report = Fake::finished(&format!("{NO_DNS}\nE: Unable to locate package kubeadm\n{MISSING}"))
        .errors(&[packages, COMMANDS_FAILED])
        .report();
    assert!(report.hint.as_ref().unwrap().contains("DNS"), "{report:?}");
    expect(report, Failed, CloudInitModuleFailed, "Temporary failure resolving");
}

#[test]
fn an_error_is_taken_off_an_unfinished_line_and_keeps_its_reason() {
    let meter = "  0     0    0 --:--:--  0:00:05 --:--:--     0curl: (7) Failed to connect";
    assert!(failed(&format!("{meter}\n{MISSING}")).message.starts_with("curl: (7) Failed"));
    let prompt = "*** config.toml [default=N] ? dpkg: error processing package containerd.io (--configure):\n \
                  end of file on stdin\nE: Sub-process /usr/bin/dpkg returned an error code (1)";
    assert_eq!(
        failed(prompt).message,
        "dpkg: error processing package containerd.io (--configure): end of file on stdin"
    );
}

#[test]
fn a_traced_command_that_fails_without_a_word_is_named_after_any_complaint() {
    let report = failed("+ cat /etc/motd\ncat: /etc/motd: No such file or directory\n+ /opt/enroll hunter2");
    expect(report, Failed, CommandFailed, "the last command was: + /opt/enroll ...");
}

#[test]
fn stack_frames_are_never_the_message_however_the_trace_was_cut() {
    let trace = [
        "k8s.io/kubernetes/cmd/kubeadm/app/cmd/phases/workflow.(*Runner).Run.func1",
        "\tk8s.io/kubernetes/cmd/kubeadm/app/cmd/phases/workflow/runner.go:262",
        "github.com/spf13/cobra.(*Command).execute",
        "github.com/spf13/cobra@v1.9.1/command.go:1015",
        "main.main",
        "runtime.goexit",
        "\truntime/asm_amd64.s:1693",
    ];
    for length in 1..=trace.len() {
        let output =
            format!("error: error execution phase kubelet-start: timed out\n{}", trace[..length].join("\n"));
        let report = failed(&output);
        assert_eq!(report.message, "kubeadm: error execution phase kubelet-start: timed out");
        assert!(!format!("{report:?}").contains("cobra"), "{report:?}");
    }
}

#[test]
fn cloud_init_22_has_a_templates_error_only_in_its_own_log() {
    let failure =
        "Failed calling handler JinjaTemplatePartHandler: [['text/jinja2']] with frequency once-per-instance";
    let traceback = format!(
        "2026-12-25 05:00:15,001 - util.py[DEBUG]: {failure}\nTraceback (most recent call last):\n  \
         File \"<unknown>\", line 36, in template\njinja2.exceptions.TemplateSyntaxError: unexpected '.'\n  \
         line 36\n    - echo hunter2 {{{{ .Values }}}}\n2026-12-25 05:00:15,002 - stages.py[DEBUG]: Calling handler"
    );
    for early in [warning(failure), String::new()] {
        let guest = Fake::finished("")
            .with(File::Log, boot(5, &early, ""))
            .with(File::DebugLog, boot(5, &traceback, ""));
        let report = guest.report();
        assert!(!format!("{report:?}").contains("hunter2"), "{report:?}");
        expect(report, Failed, TemplateError, "TemplateSyntaxError: unexpected '.' on line 37");
    }
}

#[test]
fn a_crash_is_named_only_if_it_is_what_kubeadm_waited_for() {
    let early = r#"E0101 0:0:0 1 run.go:72] "command failed" err="failed to read: open /var/lib/kubelet/config.yaml: no such file""#;
    let container = |name: &str, line: &str| {
        format!(
            "==> /var/log/containers/{name}-m_kube-system_{name}-0a1b.log <==\n2026-12-25T05:00:30.1Z stderr F {line}\n"
        )
    };
    let etcd = container(
        "etcd",
        r#"{"level":"fatal","msg":"discovery failed","error":"bind: cannot assign requested address"}"#,
    );
    let server = container(
        "kube-apiserver",
        "F0101 0:0:0 1 instance.go:9] Error creating leases: context deadline exceeded",
    );
    let scheduler = container("kube-scheduler", "F0101 0:0:0 1 server.go:9] leaderelection lost");
    let vip = container("kube-vip", r#"level=fatal msg="eth9 is not a valid interface""#);
    let no_server = "wait-control-plane: kube-apiserver check failed";
    for (error, crashes, start) in [
        (no_server, format!("{server}{etcd}"), "etcd: discovery failed: bind: cannot assign"),
        (no_server, format!("{scheduler}{server}"), "kube-apiserver: Error creating leases"),
        (no_server, format!("==> kubelet <==\n{early}\n{scheduler}{vip}"), "kubeadm: "),
        (
            "kubelet-start: timed out",
            "==> containerd <==\ncontainerd: failed to load TOML\ncontainerd successfully booted\n==> kubelet <==\nError: unknown flag".into(),
            "kubelet: unknown flag",
        ),
        ("kubelet-start: timed out", format!("==> kubelet <==\n{early}\n"), "kubeadm: "),
        (
            "kubelet-start: error uploading crisocket",
            "==> kubelet <==\n\"Started kubelet\"\n\"Unable to register node\" err=\"node is forbidden: a label\"".into(),
            "kubelet: node is forbidden",
        ),
        ("upload-config/kubeadm: context deadline exceeded", vip.clone(), "kube-vip: level=fatal msg=\"eth9"),
    ] {
        let guest = Fake::finished(&format!("error execution phase {error}\n{TRAILER}"));
        let report = guest.with(File::CrashReport, crashes).report();
        assert!(report.message.starts_with(start), "{report:#?}");
    }
}

#[test]
fn a_reason_on_another_line_reaches_the_message() {
    let no_runtime =
        format!("error execution phase preflight: fatal:\n\t[ERROR CRI]: not running\n{TRAILER}");
    let etcd = r#"{"level":"warn","logger":"etcd-client","error":"desc = \"dial tcp 192.0.2.11:2379: no route to host\""}"#;
    for (cause, words, output) in [
        (DownloadFailed, "(https://dl.example.org/kubeadm)", format!("--2026-02-09 08:30:15--  https://dl.example.org/kubeadm\n2026-02-09 08:30:15 ERROR 404: Not Found.\n{MISSING}")),
        (DownloadFailed, "curl: (22)", format!("curl: (22) The requested URL returned error: 404\nFailed to enable unit: Unit file containerd.service does not exist.\n{no_runtime}")),
        (KubeadmPreflightFailed, "[ERROR CRI]", format!("curl: (22) The requested URL returned error: 404\n{no_runtime}")),
        (KubeadmEtcdFailed, "192.0.2.11:2379: no route to host", format!("{etcd}\nerror execution phase check-etcd: context deadline exceeded\n{TRAILER}")),
        (DiskFull, "52MB more space", format!("Error: Transaction test error:\n  installing package kubelet needs 52MB more space on the / filesystem\n{MISSING}")),
        (CommandFailed, "modprobe: FATAL", "modprobe: FATAL: Module br_netfilter not found in directory /lib/modules/6.8\nsysctl: cannot stat /proc/sys/net/bridge: No such file or directory".into()),
    ] {
        expect(failed(&output), Failed, cause, words);
    }
}

#[test]
fn of_several_attempts_the_first_that_got_past_preflight_is_blamed_or_else_the_last() {
    let attempt = |error: &str| {
        format!("[preflight] Running pre-flight checks\nerror execution phase {error}\n{TRAILER}\n")
    };
    let refused = attempt("preflight: dial tcp 192.0.2.10:6443: connect: connection refused");
    let no_runtime = attempt("preflight: fatal:\n\t[ERROR CRI]: not running");
    let no_token = attempt("preflight: could not find a JWS signature in the cluster-info ConfigMap");
    let taken =
        attempt("kubelet-start: a Node with name \"n\" and status \"Ready\" already exists in the cluster");
    let remains = attempt("preflight: fatal:\n\t[ERROR Port-10250]: Port 10250 is in use");
    expect(failed(&[refused, taken, remains].concat()), Failed, NodeNameTaken, "already exists");
    expect(failed(&[no_runtime, no_token].concat()), Failed, KubeadmTokenRejected, "JWS");
}
