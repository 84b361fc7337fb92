use super::{Catalog, Plan, Template};
use crate::{
    api::{Reason, source::CloneMode},
    blueprint::Blueprint,
    datacenter::{StorageFacts, Vm},
    proxmox::{Host, HostRow, Inventory, StorageRow, VmRef, Vmid},
};

const NAME: &str = "capve-v1.34.3-0a1b2c3d";

fn inventory() -> Inventory {
    let mut inventory = Inventory::default();
    for host in ["a", "b", "c"] {
        inventory.hosts.insert(host.into(), HostRow { online: true, ..HostRow::default() });
        for (kind, shared) in [("lvmthin", false), ("zfspool", false), ("rbd", true), ("lvm", true)] {
            inventory.storages.push(StorageRow {
                name: kind.into(),
                kind: kind.into(),
                host: host.into(),
                shared,
                available: true,
                content: vec!["images".into()],
                free: None,
            });
        }
    }
    inventory
}

fn vm(host: &str, vmid: u32, config: &[(&str, &str)]) -> Vm {
    Vm { at: VmRef { host: host.into(), vmid: Vmid(vmid) }, config: config.iter().copied().collect() }
}

/// A template whose notes were written for the VM `marked`.
fn template(host: &str, vmid: u32, storage: &str, name: &str, marked: u32) -> Vm {
    // The released form of the marker.
    let notes = format!("Mine.\r\n\r\ncapve-baked: vmid={marked} name={NAME} version=v1.34.3\r\n");
    let disk = format!("{storage}:base-{vmid}-disk-0");
    vm(
        host,
        vmid,
        &[("template", "1"), ("name", name), ("description", &notes), ("scsi0", &disk), ("tags", NAME)],
    )
}

fn plan(storage: &str, copies: &[(&str, &str)], inventory: &Inventory) -> Plan {
    let mut cluster = Blueprint::default();
    cluster.proxmox.storage = Some(storage.into());
    let copies: Vec<_> =
        copies.iter().map(|(host, storage)| template(host, 100, storage, NAME, 100)).collect();
    Plan::new(NAME.into(), &cluster, &Vec::from_iter(&copies), inventory, &StorageFacts::default()).unwrap()
}

#[test]
fn local_storage_takes_a_copy_on_each_host_and_shared_storage_two() {
    use CloneMode::*;
    for (storage, copies, hosts, clone) in [
        ("lvmthin", &[][..], "abc", Linked),
        ("lvmthin", &[("b", "lvmthin")], "ac", Linked),
        ("zfspool", &[], "abc", Full),
        ("rbd", &[], "ab", Linked),
        ("rbd", &[("c", "rbd")], "a", Linked),
        ("rbd", &[("a", "rbd"), ("b", "rbd")], "", Linked),
        ("lvm", &[], "ab", Full),
        // A linked clone would stay on the template's storage.
        ("lvmthin", &[("a", "rbd"), ("b", "rbd")], "", Full),
    ] {
        let plan = plan(storage, copies, &inventory());
        let planned: String = plan.hosts.iter().map(Host::as_str).collect();
        assert_eq!((&*planned, plan.clone), (hosts, clone), "{storage} with {copies:?}");
    }
}

#[test]
fn a_host_that_is_offline_is_named_only_if_it_will_have_no_copy_in_reach() {
    let mut inventory = inventory();
    inventory.hosts.get_mut(&"a".into()).unwrap().online = false;
    let skipped = plan("lvmthin", &[], &inventory).skipped;
    assert!(
        matches!(&skipped[..], [(host, why)] if host.as_str() == "a" && why.reason == Reason::HostUnreachable)
    );
    assert_eq!(plan("rbd", &[], &inventory).skipped, []);
}

#[test]
fn a_shared_copy_goes_to_the_next_host_that_has_room() {
    let mut inventory = inventory();
    inventory.hosts.get_mut(&"a".into()).unwrap().memory = Some(1 << 30);
    assert_eq!(plan("rbd", &[], &inventory).hosts, ["b".into(), "c".into()]);
    inventory.hosts.get_mut(&"b".into()).unwrap().in_maintenance = true;
    assert_eq!(plan("rbd", &[("c", "rbd")], &inventory).hosts, []);
}

#[test]
fn only_a_template_with_its_own_marker_and_name_is_ours() {
    assert!(Template::of(&template("a", 100, "rbd", NAME, 100)).is_some_and(|it| it.is_finished));
    assert!(
        Template::of(&template("a", 100, "rbd", "capve-bake-01020304", 100))
            .is_some_and(|it| !it.is_finished)
    );
    assert!(Template::of(&template("a", 100, "rbd", "keep-me", 100)).is_none());
    let restored = template("a", 101, "rbd", NAME, 100);
    assert!(Template::of(&restored).is_none());
    assert!(
        Catalog::new(vec![restored], Vec::new()).copies_of(NAME).unwrap_err().detail.contains("did not bake")
    );
}

#[test]
fn a_template_is_used_by_what_has_its_tag_or_its_disk() {
    let catalog = Catalog::new(
        vec![
            template("a", 100, "rbd", NAME, 100),
            template("b", 101, "rbd", NAME, 101),
            vm("c", 200, &[("tags", &format!("prod;{NAME}"))]),
            vm("c", 201, &[("scsi0", "rbd:base-100-disk-0/vm-201-disk-0")]),
            vm("c", 202, &[("scsi0", "rbd:base-1000-disk-0/vm-202-disk-0")]),
            vm("c", 203, &[("name", "capve-bake-01020304"), ("tags", NAME)]),
        ],
        Vec::new(),
    );
    let users: Vec<_> = catalog.templates.iter().map(|template| template.used_by.join(", ")).collect();
    assert_eq!(users, ["VM 200 on c, VM 201 on c, VM 203 on c", "VM 200 on c, VM 203 on c"]);
}
