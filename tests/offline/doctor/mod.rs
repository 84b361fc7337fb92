//! `capve setup` and `capve doctor`, as commands, against pve-sim with privileges enforced.

mod firewall;
mod hardware;
mod mobility;
mod privileges;
mod variables;

use std::{net::TcpListener, process::Stdio};

use capve_lab::pveum::{run_on_host, set_up};
use pve_sim::{Server, Sim, Storage, StorageKind, TOKEN_ID, TOKEN_SECRET, Version, VmSpec, World};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, process::Command};

struct Proxmox {
    sim: Sim,
    server: Server,
}

struct Run {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Proxmox {
    async fn start(world: &World) -> Self {
        capve::proxmox::install_crypto();
        let sim = Sim::new(world.clone()).unwrap();
        Self { server: sim.serve().await.unwrap(), sim }
    }

    async fn run(&self, arguments: &[&str], variables: &[(&str, &str)], input: &[u8]) -> Run {
        let mut doctor = Command::new(env!("CARGO_BIN_EXE_capve"));
        doctor.env_clear().arg("doctor").args(arguments);
        doctor.env("PROXMOX_URL", self.server.url()).env("PROXMOX_CA", self.server.ca_pem());
        doctor
            .env("PROXMOX_TOKEN", TOKEN_ID)
            .env("PROXMOX_SECRET", TOKEN_SECRET)
            .envs(variables.iter().copied());
        let mut doctor =
            doctor.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // The doctor stops reading an input that is too long.
        let _ = doctor.stdin.take().unwrap().write_all(input).await;
        let output = doctor.wait_with_output().await.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stdout.contains(TOKEN_SECRET) && !stderr.contains(TOKEN_SECRET));
        assert_eq!(self.sim.write_count(), 0, "the doctor only reads");
        Run { code: output.status.code(), stdout, stderr }
    }

    /// The findings of one status, for some manifests or for none.
    async fn findings(&self, status: &str, manifests: &[Value]) -> Vec<Value> {
        self.findings_with(status, &[], manifests).await
    }

    /// The messages of one check's findings of one status.
    async fn messages(&self, status: &str, check: &str, manifests: &[Value]) -> Vec<String> {
        let findings = self.findings(status, manifests).await;
        findings.iter().filter(|it| it["check"] == check).map(|it| text(it, "message").to_owned()).collect()
    }

    async fn findings_with(
        &self,
        status: &str,
        variables: &[(&str, &str)],
        manifests: &[Value],
    ) -> Vec<Value> {
        let arguments = if manifests.is_empty() { &["-o", "json"][..] } else { &["-o", "json", "-f", "-"] };
        let input: String = manifests.iter().map(|object| format!("---\r\n{object}\r\n")).collect();
        let run = self.run(arguments, variables, input.as_bytes()).await;
        let report: Value = serde_json::from_str(&run.stdout).expect(&run.stderr);
        assert_eq!(run.code, Some(if report["ok"] == true { 0 } else { 1 }));
        report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|finding| finding["status"] == status)
            .cloned()
            .collect()
    }
}

async fn failures(world: &World, manifests: &[Value]) -> Vec<Value> {
    Proxmox::start(world).await.findings("failed", manifests).await
}

fn object(kind: &str, spec: Value) -> Value {
    let version = match kind {
        "Cluster" | "MachineDeployment" => "cluster.x-k8s.io/v1beta2",
        "KubeadmControlPlane" => "controlplane.cluster.x-k8s.io/v1beta2",
        "InClusterIPPool" => "ipam.cluster.x-k8s.io/v1alpha2",
        _ => "infrastructure.cluster.x-k8s.io/v1alpha1",
    };
    json!({ "apiVersion": version, "kind": kind, "metadata": { "name": "c" }, "spec": spec })
}

/// A cluster of `replicas` machines. They clone template 9000 unless `machine` has a source.
fn cluster(spec: Value, mut machine: Value, replicas: u32) -> Vec<Value> {
    if machine["source"].is_null() {
        machine["source"] = json!({ "template": { "vmid": 9000 } });
    }
    let reference = json!({ "infrastructureRef": { "kind": "PveMachineTemplate", "name": "c" } });
    vec![
        object("PveCluster", spec),
        object("PveMachineTemplate", json!({ "template": { "spec": machine } })),
        object("MachineDeployment", json!({ "replicas": replicas, "template": { "spec": reference } })),
    ]
}

fn text<'a>(finding: &'a Value, field: &str) -> &'a str {
    finding[field].as_str().unwrap_or_default()
}

#[tokio::test]
async fn an_unknown_certificate_is_refused_and_its_fingerprint_offered() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let refused = proxmox.run(&[], &[("PROXMOX_CA", "")], b"").await;
    assert_eq!((refused.code, proxmox.sim.call_count()), (Some(1), 0));
    let offered =
        refused.stdout.lines().find_map(|line| line.split("run: export PROXMOX_FINGERPRINT=").nth(1));
    let pinned = [("PROXMOX_CA", ""), ("PROXMOX_FINGERPRINT", &offered.unwrap().to_lowercase())];
    assert_eq!(proxmox.run(&[], &pinned, b"").await.code, Some(0));
}

#[tokio::test]
async fn bad_credentials_name_the_variable_or_the_token() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    for (variable, value, expected) in [
        ("PROXMOX_URL", "", "PROXMOX_URL is not set"),
        ("PROXMOX_TOKEN", "capve", "PROXMOX_TOKEN must look like"),
        ("PROXMOX_SECRET", "wrong", "does not accept the token"),
    ] {
        let run = proxmox.run(&[], &[(variable, value)], b"").await;
        assert!(run.code == Some(1) && run.stdout.contains(expected), "{}", run.stdout);
    }
}

#[tokio::test]
async fn one_dead_host_is_only_a_warning() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let second = proxmox.sim.serve_at(Some("pve2"), "127.0.0.1:0".parse().unwrap()).await.unwrap();
    proxmox.sim.host_off("pve2").unwrap();
    let urls = format!("{}, {}/api2/json\n", second.url(), proxmox.server.url());
    let run = proxmox.run(&[], &[("PROXMOX_URL", &urls)], b"").await;
    assert_eq!(run.code, Some(0), "{}", run.stdout);
    assert_eq!(run.stdout.lines().filter(|line| line.starts_with("warning")).count(), 2, "{}", run.stdout);
    assert!(run.stdout.contains("can be made on pve1, pve3"), "{}", run.stdout);
}

#[tokio::test]
async fn seeds_that_travel_by_ssh_are_pointed_out_until_each_host_has_its_url() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let on = |storage| cluster(json!({ "seedStorage": storage }), json!({}), 1);
    let says_ssh = |warning: &Value| text(warning, "message").contains("pve2, pve3 travel by root's SSH");
    assert!(!proxmox.findings("warning", &on("shared")).await.iter().any(says_ssh));
    assert!(proxmox.findings("warning", &on("local")).await.iter().any(says_ssh));

    let mut servers = Vec::new();
    for host in ["pve1", "pve2", "pve3"] {
        servers.push(proxmox.sim.serve_at(Some(host), "127.0.0.1:0".parse().unwrap()).await.unwrap());
    }
    let urls = servers.iter().map(|server| server.url().to_string()).collect::<Vec<_>>().join(",");
    let input: String = on("local").iter().map(|object| format!("---\n{object}\n")).collect();
    let run = proxmox.run(&["-f", "-"], &[("PROXMOX_URL", &urls)], input.as_bytes()).await;
    assert!(
        run.stdout.contains("can be made on pve1, pve2, pve3") && !run.stdout.contains("SSH"),
        "{}",
        run.stdout
    );
}

#[tokio::test]
async fn lost_quorum_fails_and_a_token_that_cannot_ask_for_it_is_only_warned() {
    let mut world = set_up(World::homelab(Version::V9), &[]).unwrap();
    let proxmox = Proxmox::start(&world).await;
    proxmox.sim.cut_off("pve1").unwrap();
    let failed = proxmox.findings("failed", &[]).await;
    assert!(text(&failed[0], "message").contains("no quorum"), "{failed:?}");

    let privilege_warnings = async |world: &World| {
        let warnings = Proxmox::start(world).await.findings("warning", &[]).await;
        Vec::from_iter(warnings.into_iter().filter(|warning| warning["check"] == "privileges"))
    };
    world.tokens[0].acl.remove("/").unwrap();
    assert_eq!(failures(&world, &[]).await, [] as [Value; 0]);
    let warning = &privilege_warnings(&world).await[0];
    assert!(text(warning, "message").contains("lacks Sys.Audit on /,"), "{warning}");
    run_on_host(&mut world, text(warning, "mend")).unwrap();
    assert_eq!(privilege_warnings(&world).await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_storage_without_the_content_type_is_mended_by_the_command_given() {
    let mut world = World::homelab(Version::V9);
    world.storages.iter_mut().for_each(|storage| storage.content.retain(|content| content != "import"));
    let failed = failures(&world, &[]).await;
    assert_eq!(failed.len(), 1, "{failed:?}");
    run_on_host(&mut world, text(&failed[0], "mend")).unwrap();
    assert_eq!(failures(&world, &[]).await, [] as [Value; 0]);
}

#[tokio::test]
async fn what_a_machine_names_must_exist() {
    let mut world = World::homelab(Version::V9);
    world.hosts[..2].iter_mut().for_each(|host| host.bridges.push("vmbr1".into()));
    let proxmox = Proxmox::start(&world).await;
    for (machine, expected) in [
        (json!({ "source": { "template": { "name": "typo" } } }), "no template has the name typo"),
        (json!({ "source": { "image": { "url": "https://example.com/a.raw.xz" } } }), "compressed"),
        (json!({ "storage": "tank" }), "there is no storage tank"),
        (json!({ "storage": "local" }), "does not take images"),
        (json!({ "interfaces": [{ "bridge": "vmbr1" }] }), "pve3 has no bridge vmbr1"),
        (json!({ "hosts": ["pve9"] }), "none of Proxmox's hosts"),
        (json!({ "resourcePool": "nope" }), "there is no resource pool nope"),
        (json!({ "pciDevices": [{ "mapping": "gpu" }] }), "there is no mapping gpu"),
        (json!({ "memory": { "size": "lots" } }), "such as 512Mi"),
    ] {
        let failed = proxmox.findings("failed", &cluster(json!({}), machine, 1)).await;
        assert!(
            failed.len() == 1 && text(&failed[0], "message").contains(expected),
            "{expected}: {failed:?}"
        );
    }
}

#[tokio::test]
async fn capacity_counts_every_replica_and_shows_the_sums() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let of_30_gib = |replicas| cluster(json!({}), json!({ "memory": { "size": "30Gi" } }), replicas);
    assert_eq!(proxmox.findings("failed", &of_30_gib(6)).await, [] as [Value; 0]);
    let failed = proxmox.findings("failed", &of_30_gib(u32::MAX)).await;
    assert_eq!(failed[0]["reason"], "WaitingForCapacity");
    let message = text(&failed[0], "message");
    assert!(
        message.contains("only 6 of") && message.contains("60Gi of memory in use + 30Gi wanted"),
        "{message}"
    );
}

#[tokio::test]
async fn many_groups_cost_no_more_calls_than_one_and_the_dry_run_says_where_it_stopped() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let machines = |count| {
        let spec = json!({ "source": { "template": { "vmid": 9000 } } });
        let machine = |number| {
            let mut machine = object("PveMachine", spec.clone());
            machine["metadata"]["name"] = format!("m{number}").into();
            machine
        };
        let cluster = object("PveCluster", json!({ "placement": { "maxMemoryPercent": 0 } }));
        (0..count).map(machine).chain([cluster]).collect::<Vec<_>>()
    };
    let is_cut_short = |warning: &Value| text(warning, "message").contains("the first 2000 machines only");
    assert!(!proxmox.findings("warning", &machines(1)).await.iter().any(is_cut_short));
    let calls_for_one = proxmox.sim.call_count();
    assert!(proxmox.findings("warning", &machines(2001)).await.iter().any(is_cut_short));
    assert_eq!(proxmox.sim.call_count(), 2 * calls_for_one);
}

#[tokio::test]
async fn the_endpoint_must_be_free_and_outside_the_cluster_s_ranges() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = json!({ "host": "127.0.0.1", "port": listener.local_addr().unwrap().port() });
    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "c" });
    let machine = json!({ "interfaces": [{ "addressesFromPools": [pool] }] });
    let mut manifests = cluster(json!({ "controlPlaneEndpoint": endpoint }), machine, 1);
    let warnings = proxmox.findings("warning", &manifests).await;
    assert!(
        warnings.iter().any(|warning| text(warning, "message").contains("already served")),
        "{warnings:?}"
    );

    manifests.push(object("InClusterIPPool", json!({ "addresses": ["127.0.0.1-127.0.0.9"], "prefix": 8 })));
    let failed = proxmox.findings("failed", &manifests).await;
    assert!(
        text(&failed[0], "message").contains("inside 127.0.0.1-127.0.0.9 of InClusterIPPool c"),
        "{failed:?}"
    );
    manifests[3]["spec"]["excludedAddresses"] = json!(["127.0.0.1"]);
    assert_eq!(proxmox.findings("failed", &manifests).await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_file_that_is_no_manifest_is_refused_before_any_call() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let unclosed = format!("secret: [{TOKEN_SECRET}\n");
    for (input, expected) in [
        (&b""[..], "no PveCluster"),
        (b"a: \xff", "not UTF-8"),
        (unclosed.as_bytes(), "line"),
        (&vec![b' '; 9 << 20], "larger than 8 MiB"),
    ] {
        let run = proxmox.run(&["-f", "-"], &[], input).await;
        assert!(run.code == Some(2) && run.stderr.contains(expected), "{expected}: {}", run.stderr);
    }
    assert_eq!(proxmox.sim.call_count(), 0);
}

#[tokio::test]
async fn a_file_that_powershell_wrote_is_read() {
    let proxmox = Proxmox::start(&World::homelab(Version::V9)).await;
    let yaml = format!("\u{feff}{}\r\n", cluster(json!({}), json!({}), 1)[1]);
    let utf16: Vec<_> = yaml.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let run = proxmox.run(&["-f", "-"], &[], &utf16).await;
    assert!(run.code == Some(0) && run.stdout.contains("can be made on"), "{}{}", run.stdout, run.stderr);
}

#[test]
fn setup_refuses_a_name_that_is_not_one_word() {
    let error = set_up(World::homelab(Version::V9), &["--pool", "a; b"]).unwrap_err().to_string();
    assert!(error.contains("--pool") && error.contains("letters, digits"), "{error}");
}

#[test]
fn bash_completes_the_subcommands() {
    let complete = r#"source <("$0" completions bash); COMP_WORDS=(capve doc); COMP_CWORD=1; _capve capve doc capve; echo "${COMPREPLY[@]}""#;
    let bash =
        std::process::Command::new("bash").args(["-c", complete, env!("CARGO_BIN_EXE_capve")]).output();
    assert_eq!(bash.unwrap().stdout, b"doctor\n");
}
