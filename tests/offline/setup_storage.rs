//! Where `capve setup` puts its storage. The script and `--apply` must choose alike.

use capve_lab::pveum::set_up;
use pve_sim::{
    Fault, Rule, Storage,
    StorageKind::{Cephfs, Cifs, Dir, Nfs, Rbd},
    Version, World,
};

use crate::setup::Proxmox;

/// Local storages, and `others`.
fn world(others: &[Storage]) -> World {
    let mut world = World { vms: Vec::new(), ..World::homelab(Version::V9) };
    world.storages.retain(|storage| !storage.shared);
    world.storages.extend_from_slice(others);
    world
}

/// The `path`, `shared` and `is_mountpoint` of each request to add a storage.
fn added(proxmox: &Proxmox) -> Vec<String> {
    let calls = proxmox.sim.calls().into_iter().filter(|call| call.is_write() && call.path == "/storage");
    let words = calls.map(|call| {
        let given = ["path", "shared", "is_mountpoint"].into_iter().filter_map(|key| call.params.get(key));
        Vec::from_iter(given.flatten().cloned()).join(" ")
    });
    words.collect()
}

#[tokio::test]
async fn it_goes_on_the_best_file_system_that_all_hosts_mount() {
    let backups = Storage::shared("a-backups", Nfs, &["backup"]);
    let isos = Storage { path: Some("/srv/isos".into()), ..Storage::shared("isos", Cifs, &["iso"]) };
    let cephfs = Storage::shared("z-cephfs", Cephfs, &["iso", "backup"]);
    let partial = Storage { hosts: vec!["pve1".into(), "pve2".into()], ..cephfs.clone() };
    for (others, mount) in [
        (vec![Storage::shared("ceph", Rbd, &["images"]), Storage::shared("claimed", Dir, &["iso"])], None),
        (vec![partial, backups.clone()], Some("/mnt/pve/a-backups")),
        (vec![backups.clone(), isos.clone()], Some("/srv/isos")),
        (vec![backups, cephfs, isos], Some("/mnt/pve/z-cephfs")),
    ] {
        let path = mount.map(|mount| format!("{mount}/capve"));
        let scripted = set_up(world(&others), &[]).unwrap().storages.pop().unwrap();
        assert_eq!((&*scripted.name, scripted.shared, &scripted.path), ("capve", mount.is_some(), &path));

        let proxmox = Proxmox::start(world(&others)).await;
        let said = proxmox.apply("").await.said;
        let (request, why) = match mount {
            Some(mount) => (format!("{mount}/capve 1 {mount}"), "which all hosts share"),
            None => ("/var/lib/capve".into(), "since no NFS, CIFS or CephFS storage"),
        };
        assert_eq!(added(&proxmox), [request]);
        assert!(said.contains(why), "{said}");
        proxmox.sim.assert_conforms();
    }
}

#[tokio::test]
async fn one_that_exists_is_left_as_it_is() {
    let before = world(&[Storage::local("capve", Dir, &["iso"]), Storage::shared("nas", Nfs, &["iso"])]);
    assert_eq!(set_up(before.clone(), &[]).unwrap().storages.len(), before.storages.len());
    let proxmox = Proxmox::start(before).await;
    let run = proxmox.apply("").await;
    assert!(run.output.is_some() && run.said.contains("capve exists, and is left as it is"), "{}", run.said);
    assert_eq!(added(&proxmox), [""; 0]);
}

#[tokio::test]
async fn a_share_that_is_read_only_gives_way_to_local_space() {
    let proxmox = Proxmox::start(world(&[Storage::shared("nas", Nfs, &["iso"])])).await;
    let message = "create storage failed: mkdir /mnt/pve/nas/capve: Read-only file system".into();
    proxmox.sim.inject(Rule::on("POST", "/storage").nth(1), Fault::Refuse { status: 500, message });
    let run = proxmox.apply("").await;
    assert!(run.output.is_some() && run.said.contains("Read-only file system"), "{}", run.said);
    assert_eq!(added(&proxmox), ["/mnt/pve/nas/capve 1 /mnt/pve/nas", "/var/lib/capve"]);
}
