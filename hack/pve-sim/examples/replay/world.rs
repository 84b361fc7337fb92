//! From a transcript's world to a simulator.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result};
use pve_sim::{
    Firewall, Ha, Host, PciMapping, Pool, Settings, Sim, Storage, Timings, Token, User, Version, VmSpec,
    Vnet, WebImage, World,
};

use crate::transcript::{Scene, Transcript, Vm, text};
use crate::varying::regex;

pub const SECRET: &str = "made-up";
/// The sizes of the files that the transcripts were recorded with, which their worlds do not give.
const ISO_BYTES: usize = 66 << 10;
const IMAGE_FILE_BYTES: u64 = 384 << 10;
const IMAGE_DISK_MIB: u64 = 64;

pub fn token(scene: &Scene) -> Token {
    let acl = scene
        .privileges
        .iter()
        .map(|(path, held)| (path.clone(), held.split_whitespace().map(Into::into).collect()));
    Token {
        acl: acl.collect(),
        not_propagated: scene.not_propagated.iter().cloned().collect(),
        ..Token::new(&scene.token, SECRET)
    }
}

fn version(package: &str) -> Result<Version> {
    let mut numbers = package.trim().split('.').map_while(|number| number.parse::<u32>().ok());
    Ok(
        match numbers
            .next()
            .zip(numbers.next())
            .with_context(|| format!("version '{package}' is not like 9.2.11"))?
        {
            (..=8, ..=2) => Version::V8Early,
            (..=8, _) => Version::V8,
            (9, 0) => Version::V9Early,
            _ => Version::V9,
        },
    )
}

/// Tasks take long enough to be seen running, and calls that Proxmox delays are delayed.
fn timings() -> Timings {
    let (task, realistic) = (Duration::from_millis(200), Timings::realistic());
    Timings {
        clone: task,
        linked_clone: task,
        create: task,
        resize: task,
        move_disk: task,
        start: task,
        stop: task,
        shutdown: task,
        destroy: task,
        upload: task,
        download: task,
        migrate: Duration::from_secs(3),
        inventory: Duration::from_secs(1),
        silent_agent: realistic.silent_agent,
        auth_failure: realistic.auth_failure,
        // A request reaches the manager in its next round, which is at most 10 s away.
        ha: Duration::from_secs(8),
        ..Timings::instant()
    }
}

/// The hosts that a sentence names, or all if it names none.
fn hosts_in(scene: &Scene, sentence: &str) -> Vec<String> {
    let is_named =
        |host: &&String| sentence.split(|c: char| !c.is_alphanumeric() && c != '-').any(|word| word == *host);
    let named = Vec::from_iter(scene.hosts.iter().filter(is_named).cloned());
    if named.is_empty() { scene.hosts.clone() } else { named }
}

fn storages(scene: &Scene) -> Vec<Storage> {
    let storages = scene.storages.iter().map(|(name, storage)| Storage {
        shared: storage.shared,
        hosts: if storage.nodes.is_null() { Vec::new() } else { hosts_in(scene, &storage.nodes.to_string()) },
        path: storage.shared.then(|| format!("/mnt/{name}")),
        ..Storage::local(name, storage.kind, &Vec::from_iter(storage.content.split(',')))
    });
    storages.collect()
}

fn vnets(scene: &Scene) -> Vec<Vnet> {
    let zone = regex(r"zone (\w+)");
    let vnets = scene.vnets.iter().map(|(name, sentence)| Vnet {
        name: name.clone(),
        zone: zone.captures(sentence).map_or("zone", |found| found.extract::<1>().1[0]).into(),
        hosts: if sentence.contains("not applied") { Vec::new() } else { hosts_in(scene, sentence) },
    });
    vnets.collect()
}

fn web(scene: &Scene) -> BTreeMap<String, WebImage> {
    let size = regex(r"(\d+) MiB");
    let images = scene.web.iter().map(|(url, sentence)| {
        let mib = size.captures(sentence).and_then(|found| found[1].parse().ok()).unwrap_or(IMAGE_DISK_MIB);
        (url.clone(), WebImage { file_bytes: IMAGE_FILE_BYTES, disk_bytes: mib << 20 })
    });
    images.collect()
}

/// From sentences such as "in, accept, tcp port 6443".
fn firewall(scene: &Scene) -> Firewall {
    let pattern = regex(r"(in|out), (\w+), (\w+) port (\d+)");
    scene.security_groups.iter().fold(Firewall::default(), |firewall, (name, sentence)| {
        let rules = pattern.captures_iter(sentence).map(|found| {
            let [kind, action, proto, port] = found.extract().1;
            let action = action.to_uppercase();
            Settings::from([
                ("type", kind),
                ("action", &action),
                ("proto", proto),
                ("dport", port),
                ("enable", "1"),
            ])
        });
        firewall.group(name, rules)
    })
}

/// From a sentence such as "all but 218", "216 and 217, mode stop" or "pool k8s; disabled".
fn backup_job(sentence: &str) -> Settings {
    let mut job = Settings::from([("schedule", "02:30"), ("storage", "local")]);
    let vmids = Vec::from_iter(regex(r"\b\d{3,}\b").find_iter(sentence).map(|vmid| vmid.as_str())).join(",");
    let takes_all = sentence.starts_with("all");
    if takes_all {
        job.set("all", "1");
    }
    if !vmids.is_empty() {
        job.set(if takes_all { "exclude" } else { "vmid" }, &vmids);
    }
    if sentence.contains("disabled") {
        job.set("enabled", "0");
    }
    regex(r"(mode|pool) (\w+)").captures_iter(sentence).for_each(|found| job.set(&found[1], &found[2]));
    job
}

/// The true checksum of each URL that was downloaded with a wrong one.
fn downloads(transcript: &Transcript) -> BTreeMap<String, String> {
    let wrong = transcript.wrong_checksums();
    let known = transcript.calls().filter_map(|(_, call)| {
        let (url, sent) = (call.params.get("url")?, call.params.get("checksum")?);
        Some((text(url), wrong.iter().find(|(_, wrong)| sent == wrong)?.0.clone()))
    });
    known.collect()
}

pub fn build(transcript: &Transcript) -> Result<Sim> {
    let scene = &transcript.world;
    let mappings = scene.pci_mappings.iter().map(|(id, sentence)| PciMapping {
        id: id.clone(),
        devices: hosts_in(scene, sentence).into_iter().map(|host| (host, 1)).collect(),
        mdev: false,
    });
    let has_ha = scene.ha.is_some() || scene.ha_master.is_some() || !scene.ha_resources.is_empty();
    let sim = Sim::new(World {
        version: version(&transcript.version)?,
        hosts: scene
            .hosts
            .iter()
            .map(|name| Host { bridges: scene.bridges.clone(), ..Host::new(name) })
            .collect(),
        qdevice: scene.qdevice.is_some(),
        ha: has_ha.then(|| Ha { master: scene.ha_master.clone() }),
        firewall: firewall(scene),
        backup_jobs: scene
            .backup_jobs
            .iter()
            .map(|(id, sentence)| (id.clone(), backup_job(sentence)))
            .collect(),
        storages: storages(scene),
        vnets: vnets(scene),
        cpu_models: scene.cpu_models.iter().map(|name| name.trim_start_matches("custom-").into()).collect(),
        pci_mappings: mappings.collect(),
        pools: scene.pools.iter().map(|name| Pool::new(name)).collect(),
        vms: Vec::new(),
        tokens: vec![token(scene)],
        users: scene.passwords.iter().map(|(id, password)| User::new(id, password)).collect(),
        downloads: downloads(transcript),
        web: web(scene),
        timings: timings(),
        ..World::default()
    })?;
    Ok(sim)
}

/// Adds the files and VMs. The guests must have been chosen by then.
pub fn populate(sim: &Sim, scene: &Scene) -> Result<()> {
    for (place, volids) in &scene.files {
        for host in hosts_in(scene, place) {
            volids.iter().try_for_each(|volid| sim.add_file(&host, volid, vec![0; ISO_BYTES]))?;
        }
    }
    for (vmid, vm) in &scene.vms {
        add_vm(sim, *vmid, vm).with_context(|| format!("VM {vmid}"))?;
    }
    for (sid, wanted) in &scene.ha_resources {
        let vmid = sid.rsplit(':').next().and_then(|vmid| vmid.parse().ok());
        sim.set_ha_state(vmid.with_context(|| format!("'{sid}' is no HA resource"))?, Some(wanted))?;
    }
    Ok(())
}

fn add_vm(sim: &Sim, vmid: u32, vm: &Vm) -> Result<()> {
    let mut config = BTreeMap::from_iter(vm.config.iter().map(|(key, value)| (key.clone(), text(value))));
    let (lock, running) = (config.remove("lock"), vm.status != "stopped");
    sim.add_vm(VmSpec {
        vmid,
        host: vm.host.clone(),
        template: config.remove("template").is_some_and(|flag| flag == "1"),
        container: vm.kind.as_deref() == Some("lxc"),
        running,
        pool: vm.pool.clone(),
        config,
    })?;
    if running {
        sim.set_run_state(vmid, &vm.status)?;
    }
    Ok(lock.map_or(Ok(()), |lock| sim.lock_vm(vmid, &lock))?)
}
