//! Roles that never become a Node are judged by their guest alone.

use super::*;

fn data(command: &str) -> String {
    format!("#cloud-config\nruncmd:\n- {command}\n- touch /run/cluster-api/bootstrap-success.complete\n")
}

const CONTROLLER: &str = "/usr/local/bin/k0s install controller --force --enable-dynamic-config";

#[test]
fn the_data_tells_whether_a_node_is_to_come() {
    for (command, expects_node) in [
        (CONTROLLER, false),
        (&format!("{CONTROLLER} --enable-worker=false"), false),
        (&format!("{CONTROLLER} --enable-worker --no-taints"), true),
        (&format!("{CONTROLLER} --enable-worker=true"), true),
        (&format!("{CONTROLLER} --single"), true),
        ("/usr/local/bin/k0s install worker --token-file /etc/k0s.token", true),
        ("curl -sfL https://get.k3s.io | sh -s - server", true),
        ("curl -sfL https://get.k3s.io | sh -s - server --disable-agent", false),
        ("\"echo 'disable-agent: true' >/etc/rancher/rke2/config.yaml.d/a.yaml\"", false),
        ("\"echo 'disable-agent: false' >/etc/rancher/rke2/config.yaml.d/a.yaml\"", true),
        ("etcdadm join https://192.0.2.1:2379", false),
        ("kubeadm join", true),
        ("echo hello", true),
    ] {
        assert_eq!(Payload::new(data(command).as_bytes()).expects_node(), expects_node, "{command}");
    }
}

#[test]
fn a_k0s_controller_succeeds_whatever_harmless_complaints_it_prints() {
    let guest =
        Fake::finished("update-rc.d: error: unable to read /etc/init.d/k0sleave").with(File::Sentinel, "");
    for overdue in [false, true] {
        let report = guest.report_on(&data(CONTROLLER), |subject| subject.overdue = overdue);
        assert_eq!(report.warnings.len(), 1, "{report:?}");
        expect(report, Verdict::Succeeded, None, "k0s started, in a role that has no Node");
    }
    for harmless in [
        "rm: cannot remove '/var/lib/k0s': No such file or directory\nls: cannot access '/etc/k0s': No such file or directory",
        "runcmd: 2: k0s: not found",
        "runcmd: 2: k0s: not found\nruncmd: 3: k0s: not found\nk0s is now executable in /usr/local/bin",
    ] {
        let report = Fake::finished(harmless).with(File::Sentinel, "").report_on(&data(CONTROLLER), |_| {});
        expect(report, Verdict::Succeeded, None, "k0s started");
    }
    let report =
        Fake::rebooted("").report_on(&data(CONTROLLER), |subject| subject.instance_id = Some("ours"));
    expect(report, Verdict::Succeeded, None, "in an earlier boot");

    let ignition = json!({"ignition": {"version": "3.4.0"}, "unit": data(CONTROLLER)}).to_string();
    expect(
        Fake::default().with(File::Sentinel, "").report_on(&ignition, |_| {}),
        Verdict::Succeeded,
        None,
        "no Node",
    );
}

#[test]
fn its_sentinel_does_not_hide_that_k0s_never_started() {
    let missing = "runcmd: 3: /usr/local/bin/k0s: not found\nruncmd: 4: /usr/local/bin/k0s: not found";
    for (cause, output) in [
        (Cause::NameNotResolved, format!("curl: (6) Could not resolve host: get.k0s.sh\n{missing}")),
        (Cause::ServiceFailed, missing.to_owned()),
        (Cause::ServiceFailed, "Error: unknown flag: --bogus".to_owned()),
    ] {
        let report = Fake::finished(&output).with(File::Sentinel, "").report_on(&data(CONTROLLER), |_| {});
        expect(report, Verdict::Unknown, cause, output.lines().next().unwrap());
    }
}
