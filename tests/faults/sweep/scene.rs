//! What a schedule asks for: its Proxmox, its cluster and its machines.

use std::ops::RangeInclusive;

use pve_sim::{Firewall, Timings, Version, VmSpec, World};
use serde_json::{Value, json};

use super::dice::Dice;
use crate::rig::{self, from_pool, image, merged, template};

/// Few, so that VMIDs are fought over and reused.
pub const VMIDS: RangeInclusive<u32> = 1000..=1017;
pub const HOSTS: [&str; 3] = ["pve1", "pve2", "pve3"];

pub fn world(seed: u64, dice: &Dice) -> World {
    let brisk = rig::world().timings;
    let timings = dice.pick([brisk, brisk, Timings::realistic(), Timings::instant()]);
    let version = dice.pick([Version::V8, Version::V9Early, Version::V9]);
    let base = if dice.percent(25) { rig::ceph_world() } else { rig::world() };
    let mut world = World { seed, timings, version, firewall: Firewall::default().group("k8s", []), ..base };
    // It has the name that the first machine's VM will have.
    world.vms.push(VmSpec::vm(dice.roll(VMIDS), dice.pick(HOSTS), "m0", "local-lvm").running());
    world
}

pub fn cluster(dice: &Dice) -> Value {
    let base = json!({"vmidRange": {"start": VMIDS.start(), "end": VMIDS.end()}});
    let options = [
        json!({"seedStorage": "local"}),
        json!({"resourcePool": "k8s"}),
        json!({"controlPlaneEndpointFromPool": from_pool("vips")}),
        json!({"loadBalancer": {"prefix": 24, "gateway": "192.0.2.1", "machine": {"timeouts": timeouts()}}}),
    ];
    with_some(dice, base, &options)
}

pub fn machine(dice: &Dice) -> Value {
    let source = dice.pick([
        template(),
        merged(template(), &json!({"storage": "local-lvm"})),
        merged(template(), &json!({"clone": "Linked"})),
        image(),
        merged(template(), &json!({"highAvailability": true})),
    ]);
    let options = [
        json!({"rootDisk": {"size": "30Gi"}}),
        json!({"dataDisks": [{"name": "data", "size": "5Gi", "storage": "shared"}]}),
        json!({"tags": ["team-a"]}),
        json!({"firewall": {"securityGroups": ["k8s"]}, "backup": false}),
        json!({"interfaces": [{"bridge": "vmbr0", "addressesFromPools": [from_pool("lan")]}]}),
    ];
    with_some(dice, merged(source, &json!({"timeouts": timeouts()})), &options)
}

fn timeouts() -> Value {
    json!({"create": "4m", "bootstrap": "2m", "hostDown": "1m"})
}

fn with_some(dice: &Dice, base: Value, options: &[Value]) -> Value {
    options.iter().filter(|_| dice.percent(35)).fold(base, merged)
}
