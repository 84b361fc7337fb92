//! Whatever a guest prints, the report is small, printable and free of secrets.

use base64::{Engine, prelude::BASE64_STANDARD};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn assert_fit_to_show(report: &Report) {
    assert!(report.message.len() <= 768 && report.warnings.len() <= 8, "{report:?}");
    assert!(report.log.iter().map(|line| line.len() + 1).sum::<usize>() <= 4096, "{report:?}");
    let mut texts = report.log.iter().chain(&report.warnings).chain([&report.message]);
    assert!(texts.all(|text| !text.contains(char::is_control)), "{report:?}");
}

#[test]
fn secrets_are_known_by_their_shape() {
    for (line, secret) in [
        ("kubeadm join --token abcdef.0123456789abcdef", "0123456789abcdef"),
        (r#"the bootstrap token "wrong-Value" was not of the form"#, "wrong-Value"),
        ("--certificate-key 9f8e7d6c5b4a39289f8e7d6c5b4a39289f8e7d6c5b4a3928", "9f8e7d6c"),
        ("error: MIIEpAIBAAKCAQEAu1SU1LfVLPHCozMxH2Mo4lgOEePzNm0tRgeLezV6ffAt0gun", "MIIEpAIB"),
        ("-----BEGIN EC PRIVATE KEY-----\nshort==\n-----END EC PRIVATE KEY-----", "short"),
        ("curl: (7) https://deploy:hunter2@example.com/x", "hunter2"),
        ("Unsupported proxy syntax in 'http://svc:Wint3r/hunter2@proxy.example.com:3128'", "hunter2"),
        ("unable to access 'https://hunter2hunter2@git.example.com/a.git'", "hunter2"),
        ("Failed to fetch https://dl.example.com/tN7qLx2Vb9KmR4sW/deb/InRelease", "tN7qLx2"),
        ("https://blob.example.com/kubeadm?sp=r&sig=hunter2%3D", "hunter2"),
        ("> Cookie: theme=dark; session=hunter2", "hunter2"),
        ("curl -u deploy:hunter2 https://example.com", "hunter2"),
        ("Authorization: Bearer hunter2hunter2", "hunter2"),
        ("export DB_PASSWORD='two words'", "words"),
        ("  passwd: correct horse battery", "battery"),
        (r#"{"auth":"aHVudGVyMg=="}"#, "aHVudGVy"),
        ("Command: ['login', '--password', 'hunter2']", "hunter2"),
        ("ops:$6$salt$hashhashhash:19000", "hashhash"),
        ("+ ./enrol hunter2", "hunter2"),
        ("K3S_TOKEN=hunter2 failed", "hunter2"),
        ("to\x1b[1mken: hunter2", "hunter2"),
        ("runcmd.1: {'echo hunter2': 'x'} is not of type 'string'", "hunter2"),
        ("found undefined alias 'hunter2'", "hunter2"),
    ] {
        let shown = Payload::unknown().redact(line);
        assert!(!shown.contains(secret), "{shown}");
    }
}

#[test]
fn what_explains_a_failure_is_left_alone() {
    let data = "#cloud-config
write_files:
- path: /run/kubeadm/join.yaml
  content: |
    discovery:
      bootstrapToken:
        apiServerEndpoint: 192.0.2.1:6443
        token: abcdef.0123456789abcdef
    taints:
    - key: node.cluster.x-k8s.io/uninitialized
- path: /etc/modules-load.d/k8s.conf
  content: |
    br_netfilter
chpasswd:
  expire: false
  users:
  - name: deploy
    password: hunter2
runcmd:
- mkdir -p /var/lib/etcd
- docker login example.com && mkdir -p /opt/tools
";
    for line in [
        "dial tcp 192.0.2.1:6443: connect: no route to host",
        "modprobe: FATAL: Module br_netfilter not found",
        "invalid token: it has expired",
        "GET https://registry.example.com:5000/kube-apiserver@sha256:0a1b failed",
        "ssh://git@git.example.com/KubernetesTools/v1.34.3/InRelease?timeout=10s",
        "bad name CI_MISSING_JINJA_VAR/provider_id",
        "open /etc/passwd: no such file or directory",
        "chpasswd: (user deploy) pam_chauthtok() failed",
        "mkdir: cannot create directory '/opt/tools'",
        "[ERROR FileAvailable--etc-kubernetes-manifests-kube-apiserver.yaml]: already exists",
        "[ERROR FileContent--proc-sys-net-bridge-bridge-nf-call-ip6tables]: does not exist",
        "cannot unmarshal object into Go struct field NodeRegistrationOptions.kubeletExtraArgs of type []v1beta4.Arg",
        r#"none of the public keys "sha256:9f8e7d6c5b4a39289f8e7d6c5b4a39289f8e7d6c5b4a3928" are pinned"#,
        r#"could not find a JWS signature in the cluster-info ConfigMap for token ID "abcdef""#,
        "lookup worker.k8sclusterdomain1 failed for instance 5f0c2d1e-8a3b-4c7d-9e6f-0a1b2c3d4e5f",
    ] {
        assert_eq!(Payload::new(data.as_bytes()).redact(line), line);
    }
}

#[test]
fn a_log_of_16_mib_keeps_its_error() {
    let filler = "Unpacking something (1.2.3) ...\n".repeat(1 << 18);
    let report = Fake::finished(&format!("{filler}{PREFLIGHT}\n{filler}")).report();
    assert_fit_to_show(&report);
    expect(report, Verdict::Failed, Cause::KubeadmPreflightFailed, "Port 10250 is in use");
}

#[test]
fn only_a_bounded_part_of_any_file_is_kept() {
    for unit in [&b"\xff"[..], b"\n", b"[ERROR ", b"[ERROR x\n"] {
        assert!(log::abridge(&unit.repeat((16 << 20) / unit.len())).len() < 2 << 20);
    }
}

/// The ways in which bootstrap data holds a secret.
fn data_holding(secret: &str) -> [String; 10] {
    let file = |rest: String| format!("{KUBEADM_DATA}write_files:\n- path: /etc/app/secret.env\n{rest}\n");
    [
        format!("{KUBEADM_DATA}users:\n- name: ops\n  plain_text_passwd: {secret}\n"),
        format!("{KUBEADM_DATA}chpasswd:\n  list: |\n    ops:{secret}\n"),
        format!("{KUBEADM_DATA}  - API_TOKEN={secret} ./enrol: not yaml\r\n"),
        format!("{KUBEADM_DATA}  - export PW={secret}\n"),
        format!("{KUBEADM_DATA}  - /opt/enroll example.org {secret}\n"),
        file(format!("  content: |\n    {secret}")),
        file(format!("  content: \"first\\nVALUE={secret}\\n\"")),
        file(format!("  encoding: b64\n  content: {}", BASE64_STANDARD.encode(secret))),
        file(format!("  content: {}", BASE64_STANDARD.encode(gzip(format!("password={secret}").as_bytes())))),
        format!("{KUBEADM_DATA}write_files:\n- content: |\n    {secret}\n  path: /etc/app/key\n"),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_part_of_a_secret_in_the_data_survives_wherever_the_line_is_cut(
        secret in "[QXZ][a-zA-Z0-9%!~]{11,30}",
        before in 0..900_usize,
        after in 0..900_usize,
    ) {
        let line = format!("error: {}{secret}{}", ".".repeat(before), ".".repeat(after));
        for data in data_holding(&secret) {
            let shown = format!("{:?}", Fake::finished(&line).report_on(&data, |_| {}));
            prop_assert!(shown.contains("error: "), "{shown}");
            prop_assert!(!shown.contains(&secret[..6]) && !shown.contains(&secret[secret.len() - 6..]), "{data}\n{shown}");
        }
    }

    #[test]
    fn no_argument_of_a_traced_command_survives_any_prefix_although_the_data_is_unknown(
        secret in "qz[a-z]{6,12}",
        prefix in "(\\[[0-9: -]{1,19}\\] |[a-z0-9]{1,8}[|>:] ?|\x1b\\[2m)?",
        prompt in "\\+{1,3}([a-z.]{1,8}:[0-9]{1,3}[:>])? ",
        program in "(/opt/|\\./)?[a-z][a-z0-9@:_.-]{0,8}",
    ) {
        for arguments in [secret.clone(), format!("-v '{secret} x'"), format!("'first line\n{secret}' last")] {
            let guest = Fake::finished(&format!("{prefix}{prompt}{program} {arguments}")).errors(&[COMMANDS_FAILED]);
            let shown = format!("{:?}", guest.report_on("", |_| {}));
            prop_assert!(shown.contains(&program) && !shown.contains(&secret), "{shown}");
        }
    }

    #[test]
    fn no_argument_in_the_data_survives_however_its_command_is_repeated(secret in "qz[a-z]{6,12}", noise in "[ -~]{0,20}") {
        let commands = [
            format!("enroll example.org {secret}"),
            format!("\"true && sudo enroll example.org '{secret}' || exit 1\""),
            format!("[enroll, example.org, {secret}]"),
            format!("enroll $(hostname) {secret}"),
            format!("enroll {{{{ ds.meta_data.local_hostname }}}} {secret}"),
        ];
        let repeats = [
            format!("{noise} enroll example.org {secret}"),
            format!("runcmd: line 3: 712 Killed enroll example.org \"{secret}\""),
            format!("error: Command: ['/usr/bin/enroll', 'example.org', '{secret}']"),
            format!("sudo: root : COMMAND=/usr/bin/enroll example.org {secret}"),
        ];
        for command in &commands {
            let payload = Payload::new(format!("{KUBEADM_DATA}  - {command}\n").as_bytes());
            for shown in repeats.iter().map(|line| payload.redact(line)) {
                prop_assert!(!shown.contains(&secret), "{command}\n{shown}");
            }
        }
    }

    #[test]
    fn the_line_that_a_yaml_error_quotes_is_never_shown(quoted in "Q[a-zA-Z0-9 :\"']{8,40}Z") {
        let mark = format!("\n  in \"<unicode string>\", line 3, column 1:\n    {quoted}\n    ^");
        let error = format!("Failed loading yaml blob. Invalid format: \"while scanning{mark}\ncould not find ':'{mark}\"");
        let early = format!("{}\n{}", warning(&error), warning("Failed at merging in cloud config part"));
        let report = Fake::finished("").with(File::Log, boot(5, &early, "")).report_on("", |_| {});
        prop_assert!(!format!("{report:?}").contains(&quoted[..5]) && report.message.contains("could not find"), "{report:?}");
    }

    #[test]
    fn any_bytes_in_any_file_give_a_report_fit_to_show(
        bytes in prop::collection::vec(any::<u8>(), 0..2000),
        lines in prop::collection::vec("(error|\\[ERROR |error execution phase |no stack trace|\t|SHA256:)?.{0,300}", 0..40),
    ) {
        assert_fit_to_show(&Fake::finished(&lines.join("\n")).errors(&[&lines.concat()]).report());
        for file in [File::Log, File::Result, File::Status, File::Semaphore, File::BootFinished, File::InstanceId] {
            assert_fit_to_show(&Fake::rebooted("").with(file, &bytes).report());
        }
        assert_fit_to_show(&Fake::finished(PREFLIGHT).report_on(&lines.join("\n"), |_| {}));
    }

    #[test]
    fn whatever_else_is_printed_the_sentinel_is_success(lines in prop::collection::vec(".{0,80}", 0..10)) {
        let guest = Fake::finished(&format!("{PREFLIGHT}\n{}", lines.join("\n"))).errors(&[COMMANDS_FAILED]);
        prop_assert_eq!(guest.with(File::Sentinel, "").report().verdict, Verdict::Succeeded);
    }

    #[test]
    fn the_checks_before_boot_take_any_text(body in "([{}%#\"':\\- \n\\[\\]é]|raw|endraw|runcmd|ds.meta_data.x){0,40}") {
        if let Err(invalid) = check(format!("## template: jinja\n#cloud-config\n{body}").as_bytes(), &[]) {
            prop_assert!(invalid.to_string().contains("line "), "{invalid}");
        }
    }
}

#[test]
fn a_traced_test_does_not_show_what_it_compares() {
    for line in ["+ [ -z hunter ]", "+ '[' hunter = x ']'", "++ [[ -n hunter ]]", "200+ enroll hunter"] {
        assert!(!Payload::unknown().redact(line).contains("hunter"), "{line}");
    }
}
