use serde_json::{Value, json};

use super::*;
use crate::{
    api::Reason::{HostUnreachable, InvalidConfiguration, WaitingForCapacity},
    api::units::GIB,
    proxmox::StorageRow,
    proxmox::{HostRow, PciMapping},
    vm::fixtures::{self, at, desired, running, vm},
};

struct World {
    inventory: Inventory,
    templates: Vec<Vm>,
    devices: Devices,
    reservations: Reservations,
    storage_facts: StorageFacts,
    bridges: Bridges,
    failed: Vec<Host>,
}

type Change = fn(&mut World);

impl World {
    fn after(change: Change) -> Self {
        let gpu = PciMapping { id: "gpu".into(), devices: [("pve2".into(), 1)].into() };
        let mut world = Self {
            inventory: fixtures::inventory(),
            templates: vec![fixtures::template()],
            devices: Devices { mappings: vec![gpu], holders: Vec::new() },
            reservations: Reservations::default(),
            storage_facts: StorageFacts::default(),
            bridges: Bridges::default(),
            failed: Vec::new(),
        };
        change(&mut world);
        world
    }

    fn resources(&self) -> Resources<'_> {
        let Self { inventory, templates, devices, reservations, storage_facts, bridges, .. } = self;
        Resources { inventory, templates, devices, reservations, storage_facts, bridges }
    }

    fn choose(&self, desired: &Desired) -> Result<Placement, State> {
        choose_host(desired, self.resources(), &self.failed)
    }

    fn host(&mut self, name: &str) -> &mut HostRow {
        self.inventory.hosts.get_mut(&Host::from(name)).unwrap()
    }

    fn storage(&mut self, host: &str, name: &str) -> &mut StorageRow {
        self.inventory.storages.iter_mut().find(|row| row.host.as_str() == host && row.name == name).unwrap()
    }

    fn run(&mut self, host: &str, vmid: u32, gib: u64) {
        self.inventory.vms.insert(Vmid(vmid), running(host, vmid, gib));
    }

    fn reserve(&mut self, host: &str, vmid: u32, group: &str, gib: u64) {
        let share = Share { group: group.into(), memory: gib * GIB, ..Share::default() };
        self.reservations.suppose(at(host, vmid), share);
    }
}

#[test]
fn the_best_host_is_chosen() {
    let (any, gpu) = (|| json!({}), json!({ "pciDevices": [{ "mapping": "gpu" }] }));
    let cases: [(&str, Value, Change, &str); 11] = [
        ("most free memory", any(), |world| world.host("pve3").memory = Some(65 * GIB), "pve3"),
        ("running VMs count", any(), |world| world.run("pve1", 100, 1), "pve2"),
        (
            "VMs that are still being made count",
            any(),
            |world| world.reserve("pve1", 100, "others", 1),
            "pve2",
        ),
        (
            "a VM that is both reserved and listed counts once",
            json!({ "hosts": ["pve1"] }),
            |world| {
                world.run("pve1", 100, 60);
                world.reserve("pve1", 100, "others", 60);
            },
            "pve1",
        ),
        (
            "fewer of the group beats more memory",
            any(),
            |world| {
                world.reserve("pve1", 100, "workers", 1);
                world.reserve("pve2", 101, "workers", 1);
                world.run("pve3", 102, 50);
            },
            "pve3",
        ),
        ("a host that failed comes last", any(), |world| world.failed = vec!["pve1".into()], "pve2"),
        (
            "where all failed, the one that failed first",
            any(),
            |world| world.failed = ["pve3", "pve1", "pve2"].map(Host::from).into(),
            "pve3",
        ),
        ("an offline host is passed over", any(), |world| world.host("pve1").online = false, "pve2"),
        (
            "room for the full disk beats a thin fit",
            json!({ "storage": "local-lvm", "rootDisk": { "size": "100Gi" } }),
            |world| world.storage("pve1", "local-lvm").free = Some(50 * GIB),
            "pve2",
        ),
        ("host names in any case", json!({ "hosts": ["PVE3"] }), |_| {}, "pve3"),
        ("the host that has the device", gpu, |_| {}, "pve2"),
    ];
    for (case, machine, change, expected) in cases {
        let placement = World::after(change).choose(&desired(machine, json!({})));
        assert_eq!(placement.map(|placement| placement.host), Ok(expected.into()), "{case}");
    }
}

#[test]
fn a_refusal_has_the_reason_of_the_likeliest_host_and_the_words_of_each() {
    let gpu = || json!({ "pciDevices": [{ "mapping": "gpu" }] });
    let cases: [(Value, Change, Reason, &str); 9] = [
        (json!({ "hosts": ["pve9"] }), |_| {}, InvalidConfiguration, "is in the machine's hosts [pve9]"),
        (
            json!({ "cpu": { "cores": 9 } }),
            |_| {},
            InvalidConfiguration,
            "pve1, pve2, pve3: cpu: 9 are wanted, and it has 8",
        ),
        (
            json!({ "cpu": { "cores": 9 } }),
            |world| world.host("pve2").online = false,
            HostUnreachable,
            "it has 8; pve2: offline",
        ),
        (
            json!({ "memory": { "size": "65Gi" } }),
            |world| world.host("pve2").online = false,
            WaitingForCapacity,
            "65Gi wanted is above 100% of 64Gi",
        ),
        (
            json!({ "hosts": ["pve1"] }),
            |world| world.storage("pve1", "shared").free = Some(9 * GIB),
            WaitingForCapacity,
            "storage shared has 9Gi free, and 10Gi is wanted",
        ),
        (json!({ "storage": "local" }), |_| {}, InvalidConfiguration, "storage local does not take images"),
        (
            json!({ "hosts": ["pve2"] }),
            |world| {
                world.templates = vec![vm(at("pve1", 9000), &[("template", "1"), ("scsi0", "local-lvm:a")])]
            },
            InvalidConfiguration,
            "pve2: no copy of the template",
        ),
        (gpu(), |world| world.devices.mappings.clear(), InvalidConfiguration, "there is no mapping gpu"),
        (
            gpu(),
            |world| world.devices.holders.push(vm(at("pve2", 100), &[("hostpci0", "mapping=gpu")])),
            WaitingForCapacity,
            "pve2: 1 of 1 gpu devices in use",
        ),
    ];
    for (machine, change, reason, words) in cases {
        let state = World::after(change).choose(&desired(machine, json!({}))).unwrap_err();
        assert!(state.reason == reason && state.detail.contains(words), "{words}: {state}");
    }
}

#[test]
fn a_refusal_carries_the_command_that_it_advises() {
    let cases: [(Value, Change, Option<&str>); 3] = [
        (json!({ "storage": "local" }), |_| {}, Some("pvesm set local --content iso,images")),
        (json!({}), |world| world.templates = vec![vm(at("pve1", 9000), &[])], Some("qm template 9000")),
        (json!({ "storage": "tank" }), |_| {}, None),
    ];
    for (machine, change, command) in cases {
        let state = World::after(change).choose(&desired(machine, json!({}))).unwrap_err();
        assert_eq!(state.command.as_deref(), command, "{state}");
    }
}

#[test]
fn workers_are_spread_over_failure_domains_and_then_over_hosts() {
    let domain = |name: &str, hosts: &[&str]| json!({ "name": name, "hosts": hosts });
    for (case, domains, expected) in [
        ("no domains", vec![], [4, 4, 4]),
        ("a host in no domain", vec![domain("a", &["pve1"]), domain("b", &["pve2"])], [4, 4, 4]),
        ("two hosts in no domain", vec![domain("a", &["pve1"])], [4, 4, 4]),
        ("two hosts in one domain", vec![domain("a", &["pve1", "pve2"]), domain("b", &["pve3"])], [3, 3, 6]),
    ] {
        let (mut world, mut counts) = (World::after(|_| {}), BTreeMap::<Host, u32>::new());
        let desired = desired(json!({}), json!({ "failureDomains": domains }));
        for vmid in 100..112 {
            let Placement { host, share, .. } = world.choose(&desired).unwrap();
            world.reservations.suppose(at(host.as_str(), vmid), share);
            *counts.entry(host).or_default() += 1;
        }
        assert_eq!(Vec::from_iter(counts.into_values()), expected, "{case}");
    }
}

#[test]
fn a_vmid_is_the_first_free_one_from_a_random_point() {
    let world = World::after(|world| {
        world.run("pve1", 101, 1);
        world.reserve("pve2", 102, "others", 1);
    });
    for (case, start, end, entropy, expected) in [
        ("the point itself", 200, 299, 1042, Ok(242)),
        ("past listed and reserved ones", 100, 199, 1, Ok(103)),
        ("round the end of the range", 100, 102, 1, Ok(100)),
        ("never that of the CSI plugin", 9999, 10_000, 0, Ok(10_000)),
        ("none left", 101, 102, 0, Err(WaitingForCapacity)),
    ] {
        let desired = desired(json!({ "vmidRange": { "start": start, "end": end } }), json!({}));
        let vmid = choose_vmid(&desired, world.resources(), entropy);
        assert_eq!(vmid.map(|vmid| vmid.0).map_err(|state| state.reason), expected, "{case}");
    }
}

#[test]
fn raw_iscsi_is_not_chosen_for_disks() {
    let world = World::after(|world| {
        let row = world.storage("pve1", "local-lvm").clone();
        let luns = StorageRow { name: "a-san".into(), kind: "iscsi".into(), shared: true, free: None, ..row };
        world.inventory.storages.retain(|storage| !storage.shared);
        world.inventory.storages.push(luns);
    });
    let host = "pve1".into();
    assert_eq!(
        world.resources().storages(&host).choose(storage::Purpose::Disk, None).unwrap().name,
        "local-lvm"
    );
}
