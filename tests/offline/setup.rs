//! `capve setup --apply` without a terminal, against pve-sim.

use std::{collections::BTreeMap, process::Stdio, time::Duration};

use capve::proxmox::{Client, Credentials};
use capve_lab::pveum::set_up;
use pve_sim::{Fault, ROOT_PASSWORD, Rule, Server, Sim, Token, User, Version, World};
use tokio::{io::AsyncWriteExt, process::Command};

pub const CAPVE: &str = env!("CARGO_BIN_EXE_capve");
pub const TOKEN: &str = "capve@pve!capi";
const PASSWORD: (&str, &str) = ("PROXMOX_PASSWORD", ROOT_PASSWORD);

pub struct Proxmox {
    pub sim: Sim,
    pub server: Server,
}

/// Standard output if the command succeeded, and standard error either way.
pub struct Run {
    pub output: Option<String>,
    pub said: String,
}

impl Proxmox {
    pub async fn start(world: World) -> Self {
        capve::proxmox::install_crypto();
        let sim = Sim::new(world).unwrap();
        Self { server: sim.serve().await.unwrap(), sim }
    }

    /// The writes so far, logins aside.
    pub fn changes(&self) -> Vec<String> {
        let writes =
            self.sim.calls().into_iter().filter(|call| call.is_write() && call.path != "/access/ticket");
        writes.map(|call| format!("{} {}", call.method, call.path)).collect()
    }

    async fn apply_with(&self, flags: &str, variables: &[(&str, &str)], input: &str) -> Run {
        let (host, fingerprint) =
            (self.server.addr(), self.server.fingerprint().to_lowercase().replace(':', ""));
        capve(&format!("setup --apply --host {host} --fingerprint {fingerprint} {flags}"), variables, input)
            .await
    }

    pub async fn apply(&self, flags: &str) -> Run {
        self.apply_with(flags, &[PASSWORD], "").await
    }
}

async fn capve(arguments: &str, variables: &[(&str, &str)], input: &str) -> Run {
    let mut command = Command::new(CAPVE);
    command.env_clear().args(arguments.split_whitespace()).envs(variables.iter().copied());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let ended = child.wait_with_output().await.unwrap();
    let [stdout, stderr] = [ended.stdout, ended.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stdout.contains(ROOT_PASSWORD) && !stderr.contains(ROOT_PASSWORD));
    match ended.status.success() {
        true => Run { output: Some(stdout), said: stderr },
        false => Run { output: None, said: stderr + &stdout },
    }
}

impl Run {
    fn variables(&self) -> BTreeMap<&str, &str> {
        let lines = self.output.as_ref().expect(&self.said).lines();
        let pairs = lines.map(|line| line.strip_prefix("export ").unwrap().split_once('=').unwrap());
        pairs.map(|(name, value)| (name, value.trim_matches('\''))).collect()
    }

    async fn assert_passes_doctor(&self) {
        let doctor = capve("doctor", &Vec::from_iter(self.variables()), "").await;
        assert!(doctor.output.is_some(), "{}", doctor.said);
    }

    #[track_caller]
    fn assert_failed(&self, words: &str) {
        assert!(self.output.is_none() && self.said.contains(words), "{}", self.said);
    }
}

/// Checks that the token has what the printed script for `flags` grants, no more and no less.
fn assert_as_scripted(sim: &Sim, flags: &str) {
    let scripted = set_up(World::homelab(sim.version()), &Vec::from_iter(flags.split_whitespace())).unwrap();
    let Token { acl, not_propagated, .. } = sim.token(TOKEN).unwrap();
    assert_eq!(acl, scripted.tokens[0].acl, "{flags}");
    assert_eq!(not_propagated, scripted.tokens[0].not_propagated, "{flags}");
}

#[tokio::test]
async fn the_token_has_the_grants_of_the_script_and_passes_the_doctor() {
    let narrow = "--pool new --template 9000 --storage shared,local-lvm --file-storage shared --bridge vmbr0 \
        --load-balancer --high-availability --pci gpu --cpu-model fast";
    for version in [Version::V8, Version::V9] {
        for flags in ["", narrow] {
            let proxmox = Proxmox::start(World::homelab(version)).await;
            let run = proxmox.apply(flags).await;
            let variables = run.variables();
            assert_as_scripted(&proxmox.sim, flags);
            run.assert_passes_doctor().await;
            proxmox.sim.assert_conforms();

            assert_eq!((variables["PROXMOX_TOKEN"], variables["PROXMOX_FINGERPRINT"]), (TOKEN, ""));
            assert_eq!(variables.contains_key("PROXMOX_POOL"), flags == narrow);
            assert!(!run.said.contains(variables["PROXMOX_SECRET"]));
            let made = |what: &str| proxmox.changes().contains(&what.to_owned());
            assert_eq!((made("POST /pools"), made("POST /storage")), (flags == narrow, flags != narrow));
        }
    }
}

#[tokio::test]
async fn ha_is_granted_only_on_request_and_with_a_word_on_what_it_opens() {
    for (flags, is_granted) in [("", false), ("--high-availability", true)] {
        let proxmox = Proxmox::start(World::homelab(Version::V9)).await;
        let (run, script) = (proxmox.apply(flags).await, capve(&format!("setup {flags}"), &[], "").await);
        for said in [&run.said, &script.output.unwrap()] {
            assert_eq!(said.contains("start, stop and migrate any VM"), is_granted, "{said}");
        }
        for (path, privilege, expected) in [
            ("/vms/1234", "VM.Migrate", true),
            ("/", "Sys.Audit", true),
            ("/", "Sys.Console", is_granted),
            ("/nodes/pve1", "Sys.Console", false),
        ] {
            let held = client(&run).permissions(Some(path)).await.unwrap();
            assert_eq!(held.grants(path, privilege), expected, "{flags}: {privilege} on {path}");
        }
    }
}

#[tokio::test]
async fn a_proxmox_that_cannot_import_is_granted_nothing_for_images() {
    let proxmox = Proxmox::start(World::homelab(Version::V8Early)).await;
    proxmox.apply("").await.assert_passes_doctor().await;
    assert_as_scripted(&proxmox.sim, "--no-images");
}

#[tokio::test]
async fn the_new_storage_is_usable_when_the_command_ends() {
    let mut world = World::homelab(Version::V9);
    world.timings.inventory = Duration::from_secs(2);
    let proxmox = Proxmox::start(world).await;
    let inventory = client(&proxmox.apply("").await).inventory().await.unwrap();
    let storage = inventory.storage(&"pve3".into(), "capve").unwrap();
    assert!(storage.available && storage.takes("iso") && storage.takes("import"), "{storage:?}");
}

fn client(run: &Run) -> Client {
    let name = |key: &str| format!("PROXMOX_{}", key.trim_start_matches("root_").to_uppercase());
    let credentials =
        Credentials::parse(|key| run.variables().get(&*name(key)).map(|value| value.to_string()));
    Client::connect(credentials.unwrap()).unwrap()
}

#[tokio::test]
async fn the_token_reads_the_address_and_gateway_of_its_bridge() {
    let mut world = World::homelab(Version::V9);
    world.hosts[0].set_address("vmbr0", "198.51.100.7/26", Some("198.51.100.1"));
    let proxmox = Proxmox::start(world).await;
    let bridges = client(&proxmox.apply("--bridge vmbr0").await).bridges(&"pve1".into()).await.unwrap();
    assert_eq!(bridges[0].address, "198.51.100.7/26".parse().ok());
    assert_eq!(bridges[0].gateway, "198.51.100.1".parse().ok());
}

#[tokio::test]
async fn a_second_run_makes_another_token_and_takes_nothing_from_the_first() {
    let proxmox = Proxmox::start(World::homelab(Version::V9)).await;
    let first = proxmox.apply("--load-balancer").await;
    // The new entry on /storage/local would hide the right to make disks there.
    let second = proxmox.apply("--no-images --storage shared --file-storage local").await;
    assert_eq!(second.variables()["PROXMOX_TOKEN"], "capve@pve!capi-2");
    assert!(second.said.contains("since capi exists"), "{}", second.said);

    first.assert_passes_doctor().await;
    for (path, privilege) in [
        ("/storage/local", "Datastore.AllocateSpace"),
        ("/vms", "VM.GuestAgent.Unrestricted"),
        ("/nodes", "Sys.AccessNetwork"),
    ] {
        let held = client(&first).permissions(Some(path)).await.unwrap();
        assert!(held.grants(path, privilege), "{privilege} on {path}");
    }
}

#[tokio::test]
async fn a_run_that_fails_at_any_kind_of_write_is_mended_by_the_next() {
    for (method, path, nth) in [
        ("POST", "/access/users", 1),
        ("POST", "/access/roles", 3),
        ("PUT", "/access/acl", 5),
        ("POST", "/storage", 1),
        ("POST", "/access/users/*/token/*", 1),
    ] {
        let proxmox = Proxmox::start(World::homelab(Version::V9)).await;
        let fault = Fault::Refuse { status: 500, message: "disk full".into() };
        proxmox.sim.inject(Rule::on(method, path).nth(nth), fault);
        proxmox.apply("").await.assert_failed("disk full");
        assert_eq!(proxmox.apply("").await.variables()["PROXMOX_TOKEN"], TOKEN);
        assert_as_scripted(&proxmox.sim, "");
    }
}

#[tokio::test]
async fn a_token_that_does_not_work_is_deleted() {
    let proxmox = Proxmox::start(World::homelab(Version::V9)).await;
    let fault = Fault::Refuse { status: 401, message: "Authentication failed!".into() };
    proxmox.sim.inject(Rule::on("GET", "/version").nth(2), fault);
    proxmox.apply("").await.assert_failed("is enabled and has not expired");
    assert_eq!(proxmox.sim.token(TOKEN), None);
}

#[tokio::test]
async fn a_name_that_the_certificate_lacks_is_pinned_by_fingerprint() {
    let sim = Sim::new(World::homelab(Version::V9)).unwrap();
    let server = sim.serve_at(None, "127.0.0.2:0".parse().unwrap()).await.unwrap();
    let proxmox = Proxmox { sim, server };
    let run = proxmox.apply("").await;
    let variables = run.variables();
    assert_eq!(
        (variables["PROXMOX_CA"], variables["PROXMOX_FINGERPRINT"]),
        ("", proxmox.server.fingerprint())
    );
    run.assert_passes_doctor().await;
}

#[tokio::test]
async fn a_certificate_that_the_system_trusts_needs_no_fingerprint() {
    let proxmox = Proxmox::start(World::homelab(Version::V9)).await;
    let roots = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&roots, proxmox.server.ca_pem()).unwrap();
    let variables = [PASSWORD, ("SSL_CERT_FILE", roots.path().to_str().unwrap())];
    let run = capve(&format!("setup --apply --host {}", proxmox.server.url()), &variables, "").await;
    // The doctor's system does not trust that CA, as the manager's would not.
    run.assert_passes_doctor().await;
}

#[tokio::test]
async fn no_request_reaches_a_host_that_nobody_vouched_for() {
    let proxmox = Proxmox::start(World::homelab(Version::V9)).await;
    let (host, shown) = (format!("--host {}", proxmox.server.url()), proxmox.server.fingerprint());
    for (flags, words) in [
        (String::new(), "give --host".to_owned()),
        (host.clone(), format!("give --fingerprint {shown}")),
        (
            format!("{host} --fingerprint {}", "0".repeat(64)),
            "not the certificate that --fingerprint names".into(),
        ),
    ] {
        capve(&format!("setup --apply {flags}"), &[PASSWORD], "").await.assert_failed(&words);
    }
    capve(&format!("setup {host}"), &[PASSWORD], "").await.assert_failed("--apply");
    assert_eq!(proxmox.sim.calls(), []);
}

#[tokio::test]
async fn secrets_come_from_standard_input_and_variables() {
    let password = " p&ss=wörd;+% ";
    let root = User {
        totp: Some("123456".into()),
        recovery_keys: vec!["0a1b-2c3d-4e5f-6071".into()],
        ..User::new("root@pam", password)
    };
    let users = vec![root, User::new("guest@pve", ROOT_PASSWORD)];
    let proxmox = Proxmox::start(World { users, ..World::homelab(Version::V9) }).await;
    let line = format!("{password}\r\n");

    proxmox.apply_with("", &[], "").await.assert_failed("give --password-stdin, or set PROXMOX_PASSWORD");
    proxmox.apply_with("--password-stdin", &[], "").await.assert_failed("found no password");
    proxmox.apply("").await.assert_failed("refused the password of root@pam");
    proxmox.apply("--login guest@pve").await.assert_failed("log in as an administrator");
    proxmox.apply_with("--password-stdin", &[], &line).await.assert_failed("PROXMOX_OTP");
    assert_eq!(proxmox.changes(), [] as [String; 0]);

    for code in ["123456", "0a1b-2c3d-4e5f-6071"] {
        let run = proxmox.apply_with("--password-stdin", &[PASSWORD, ("PROXMOX_OTP", code)], &line).await;
        assert!(run.output.is_some(), "{}", run.said);
    }
}
