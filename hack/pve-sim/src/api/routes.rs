//! Every call that the simulator serves.

use std::sync::LazyLock;

use super::params::{array, boolean, choice, integer, string, vmid};
use super::route::Handler::{Now, Paged, Slow};
use super::route::Needs::{self, Agent, Custom, Nothing, On, OnHost, OnPool, OnRoot, OnStorage, OnVm};
use super::route::{Route, route, slow};
use super::{
    account_routes, agent, backup, clone, cluster, config, create, destroy, disks, download, firewall,
    formats, ha, migrate, nodes, pools, power, status, storage, storage_config, suspend, tasks, upload,
    vm_options,
};
use crate::Version::{V8, V9, V9Early};

pub(crate) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    let groups = [
        task_routes(),
        agent_routes(),
        vm_routes(),
        storage_routes(),
        cluster_routes(),
        host_routes(),
        account_routes::all(),
        ha::routes(),
        firewall::routes(),
        backup::routes(),
    ];
    groups.into_iter().flatten().collect()
});

pub(super) fn find(method: &str, path: &str) -> Option<&'static Route> {
    let segments: Vec<_> = path.split('/').collect();
    ROUTES.iter().find(|route| route.method == method && route.matches(&segments))
}

fn cluster_routes() -> Vec<Route> {
    let member_type = || choice("type", "qemu lxc storage");
    let pool_id = || string("poolid").format(formats::pool_id);
    vec![
        route("GET /version", Nothing, Now(cluster::version)).unprotected(),
        route("GET /access/permissions", Nothing, Now(cluster::permissions))
            .unprotected()
            .taking([string("path"), string("userid")]),
        route("GET /cluster/resources", Nothing, Now(cluster::resources))
            .unprotected()
            .taking([choice("type", "vm storage node sdn")]),
        route("GET /cluster/nextid", Nothing, Now(cluster::next_id)).unprotected().taking([vmid("vmid")]),
        route("GET /cluster/status", OnRoot("Sys.Audit"), Now(cluster::status)),
        route("GET /cluster/tasks", Nothing, Now(tasks::of_cluster)).unprotected(),
        route("GET /cluster/mapping/pci", Nothing, Now(cluster::pci_mappings))
            .unprotected()
            .taking([string("check-node")]),
        route("GET /cluster/mapping/pci/{id}", Custom(cluster::may_see_mapping), Now(cluster::pci_mapping)),
        route("GET /pools", Nothing, Now(pools::list)).unprotected().taking([pool_id(), member_type()]),
        route("GET /pools/{poolid}", OnPool("Pool.Audit"), Now(pools::read))
            .unprotected()
            .taking([member_type()]),
        route("POST /pools", OnPool("Pool.Allocate"), Now(pools::create))
            .taking([pool_id().required(), string("comment")]),
        route("PUT /pools", OnPool("Pool.Allocate"), Now(pools::update))
            .taking([pool_id().required(), string("comment"), string("storage"), string("vms")])
            .taking(["allow-move", "delete"].map(boolean)),
    ]
}

fn host_routes() -> Vec<Route> {
    const INTERFACES: &str = "bridge bond eth alias vlan OVSBridge OVSBond OVSPort OVSIntPort vnet any_bridge \
        any_local_bridge";
    vec![
        route("GET /nodes", Nothing, Now(nodes::list)).unprotected(),
        route("GET /nodes/{node}/status", OnHost("Sys.Audit"), Now(nodes::status)).unprotected(),
        route("GET /nodes/{node}/network", Nothing, Now(nodes::network))
            .unprotected()
            .taking([choice("type", INTERFACES)]),
        route("GET /nodes/{node}/network/{iface}", OnHost("Sys.Audit"), Now(nodes::interface))
            .unprotected()
            .with_length("iface", 20),
        route("GET /nodes/{node}/lxc", Nothing, Now(nodes::containers)),
        route("GET /nodes/{node}/certificates/info", Nothing, Now(nodes::certificates)).unprotected(),
    ]
}

fn task_routes() -> Vec<Route> {
    let page = || [integer("start").min(0), integer("limit").min(0)];
    vec![
        route("GET /nodes/{node}/tasks/{upid}/status", Nothing, Now(tasks::status)),
        route("GET /nodes/{node}/tasks/{upid}/log", Nothing, Paged(tasks::log))
            .taking(page())
            .taking([boolean("download")]),
        route("DELETE /nodes/{node}/tasks/{upid}", Nothing, Now(tasks::abort)),
        route("GET /nodes/{node}/tasks", Nothing, Paged(tasks::list))
            .unprotected()
            .taking(page())
            .taking([choice("source", "archive active all"), boolean("errors"), vmid("vmid")])
            .taking(["since", "until"].map(integer))
            .taking(["statusfilter", "typefilter", "userfilter"].map(string)),
    ]
}

fn vm_routes() -> Vec<Route> {
    const AUDIT: Needs = OnVm(&["VM.Audit"]);
    const POWER: Needs = OnVm(&["VM.PowerMgmt"]);
    const MIGRATE: Needs = OnVm(&["VM.Migrate"]);
    const DISK: Needs = OnVm(&["VM.Config.Disk"]);
    const CONFIGURE: Needs = OnVm(&[
        "VM.Config.Disk",
        "VM.Config.CDROM",
        "VM.Config.CPU",
        "VM.Config.Memory",
        "VM.Config.Network",
        "VM.Config.HWType",
        "VM.Config.Options",
        "VM.Config.Cloudinit",
    ]);
    let digest = |name| string(name).length(40);
    let disk = |name| string(name).format(formats::drive_name);
    let (skiplock, timeout) = (|| boolean("skiplock"), || integer("timeout").min(0));
    let copying = || [string("storage"), choice("format", "raw qcow2 vmdk"), integer("bwlimit").min(0)];
    let update = || {
        vm_options::all().chain([
            string("delete"),
            string("revert"),
            digest("digest"),
            boolean("force"),
            skiplock(),
        ])
    };
    vec![
        route("GET /nodes/{node}/qemu", Nothing, Now(nodes::vms)).taking([boolean("full")]),
        route("POST /nodes/{node}/qemu", Nothing, slow!(create::create))
            .taking(vm_options::all())
            .taking([vmid("vmid").required(), string("pool").format(formats::pool_id), string("storage")])
            .taking([string("archive").length(255), integer("bwlimit").min(0)])
            .taking(["force", "live-restore", "start", "unique"].map(boolean))
            .taking([string("import-working-storage").since(V8), boolean("ha-managed").since(V9)]),
        route("DELETE /nodes/{node}/qemu/{vmid}", OnVm(&["VM.Allocate"]), slow!(destroy::destroy))
            .taking(["purge", "destroy-unreferenced-disks", "skiplock"].map(boolean)),
        route("POST /nodes/{node}/qemu/{vmid}/clone", Custom(clone::may_clone), slow!(clone::clone))
            .taking([vmid("newid").required(), string("name").format(formats::dns_name), boolean("full")])
            .taking([string("description"), string("target"), string("snapname").length(40)])
            .taking([string("pool").format(formats::pool_id)])
            .taking(copying()),
        route("GET /nodes/{node}/qemu/{vmid}/config", AUDIT, Now(config::read))
            .unprotected()
            .taking([boolean("current"), string("snapshot").length(40)]),
        route("GET /nodes/{node}/qemu/{vmid}/pending", AUDIT, Now(config::pending)).unprotected(),
        route("PUT /nodes/{node}/qemu/{vmid}/config", CONFIGURE, slow!(config::put)).taking(update()),
        route("POST /nodes/{node}/qemu/{vmid}/config", CONFIGURE, slow!(config::post))
            .taking(update())
            .taking([integer("background_delay").min(1).max(30), string("import-working-storage").since(V8)]),
        route("PUT /nodes/{node}/qemu/{vmid}/resize", DISK, slow!(disks::resize))
            .taking([disk("disk").required(), string("size").format(formats::new_size).required()])
            .taking([digest("digest"), skiplock()]),
        route("POST /nodes/{node}/qemu/{vmid}/move_disk", DISK, slow!(disks::move_disk))
            .taking([disk("disk").required(), boolean("delete"), digest("digest")])
            .taking([vmid("target-vmid"), disk("target-disk"), digest("target-digest")])
            .taking(copying()),
        route("POST /nodes/{node}/qemu/{vmid}/template", OnVm(&["VM.Allocate"]), slow!(disks::template))
            .taking([disk("disk")]),
        route("GET /nodes/{node}/qemu/{vmid}/status/current", AUDIT, Now(status::current)),
        route("POST /nodes/{node}/qemu/{vmid}/status/start", POWER, slow!(power::start))
            .taking([skiplock(), timeout(), string("stateuri").length(128)])
            .taking([
                choice("migration_type", "secure insecure"),
                boolean("with-conntrack-state").since(V9Early),
            ])
            .taking(["force-cpu", "machine", "migratedfrom", "migration_network"].map(string))
            .taking(["nets-host-mtu", "targetstorage"].map(string)),
        route("POST /nodes/{node}/qemu/{vmid}/status/stop", POWER, slow!(power::stop))
            .taking([skiplock(), timeout(), string("migratedfrom")])
            .taking(["keepActive", "overrule-shutdown"].map(boolean)),
        route("POST /nodes/{node}/qemu/{vmid}/status/shutdown", POWER, slow!(power::shutdown)).taking([
            skiplock(),
            timeout(),
            boolean("keepActive"),
            boolean("forceStop"),
        ]),
        route("POST /nodes/{node}/qemu/{vmid}/status/reboot", POWER, slow!(power::reboot))
            .taking([timeout()]),
        route("POST /nodes/{node}/qemu/{vmid}/status/suspend", POWER, slow!(suspend::suspend)).taking([
            skiplock(),
            boolean("todisk"),
            string("statestorage"),
        ]),
        route("POST /nodes/{node}/qemu/{vmid}/status/resume", POWER, slow!(suspend::resume))
            .taking([skiplock(), boolean("nocheck")]),
        route("GET /nodes/{node}/qemu/{vmid}/migrate", MIGRATE, Now(migrate::precondition))
            .taking([string("target")]),
        route("POST /nodes/{node}/qemu/{vmid}/migrate", MIGRATE, slow!(migrate::migrate))
            .taking([
                string("target").required(),
                integer("bwlimit").min(0),
                choice("migration_type", "secure insecure"),
            ])
            .taking(["migration_network", "targetstorage"].map(string))
            .taking(["force", "online", "with-local-disks"].map(boolean))
            .taking([boolean("with-conntrack-state").since(V9Early)]),
    ]
}

fn storage_routes() -> Vec<Route> {
    const SEE: Needs = OnStorage(storage::SEE);
    const UPLOAD: Needs = OnStorage(&["Datastore.AllocateTemplate"]);
    const DOWNLOAD: Needs = Custom(download::may_download);
    let file = || {
        [
            choice("content", "iso vztmpl import").required(),
            string("filename").length(255).required(),
            string("checksum"),
            choice("checksum-algorithm", "md5 sha1 sha224 sha256 sha384 sha512"),
        ]
    };
    const KINDS: &str = "btrfs cephfs cifs dir esxi iscsi iscsidirect lvm lvmthin nfs pbs rbd zfs zfspool";
    const DEFINE: Needs = On("/storage", "Datastore.Allocate");
    vec![
        route("GET /storage", Nothing, Now(storage_config::list))
            .unprotected()
            .taking([choice("type", KINDS)]),
        route("GET /storage/{storage}", OnStorage(&["Datastore.Allocate"]), Now(storage_config::read))
            .unprotected(),
        route("POST /storage", DEFINE, Now(storage_config::create))
            .taking([string("storage").required(), choice("type", KINDS).required(), boolean("shared")])
            .taking(["content", "is_mountpoint", "nodes", "path"].map(string)),
        route("DELETE /storage/{storage}", DEFINE, Now(storage_config::delete)),
        route("GET /nodes/{node}/storage", Nothing, Now(storage::list))
            .taking(["content", "storage", "target"].map(string))
            .taking(["enabled", "format"].map(boolean)),
        route("GET /nodes/{node}/storage/{storage}/status", SEE, Now(storage::status)),
        route("GET /nodes/{node}/storage/{storage}/content", SEE, Now(storage::content))
            .taking([string("content"), vmid("vmid")]),
        route("GET /nodes/{node}/storage/{storage}/content/{volume}", Nothing, Now(storage::volume)),
        route("DELETE /nodes/{node}/storage/{storage}/content/{volume}", Nothing, slow!(storage::delete))
            .taking([integer("delay").min(1).max(30)]),
        route("POST /nodes/{node}/storage/{storage}/upload", UPLOAD, slow!(upload::upload))
            .taking(file())
            .taking([string("tmpfilename")])
            // The host that took an upload copies it to the one in the path.
            .unforwarded(),
        route("POST /nodes/{node}/storage/{storage}/download-url", DOWNLOAD, slow!(download::download))
            .taking(file())
            .taking([string("url").format(formats::url).required(), string("compression")])
            .taking([boolean("verify-certificates")]),
    ]
}

fn agent_routes() -> Vec<Route> {
    const UNRESTRICTED: &str = "VM.GuestAgent.Unrestricted";
    const AUDIT: Needs = Agent(&["VM.GuestAgent.Audit", UNRESTRICTED]);
    const READ: Needs = Agent(&["VM.GuestAgent.FileRead", UNRESTRICTED]);
    const WRITE: Needs = Agent(&["VM.GuestAgent.FileWrite", UNRESTRICTED]);
    const RUN: Needs = Agent(&[UNRESTRICTED]);
    macro_rules! query {
        ($method:literal, $name:literal) => {
            route(
                concat!($method, " /nodes/{node}/qemu/{vmid}/agent/", $name),
                AUDIT,
                Slow(|request| Box::pin(agent::query(request, concat!("guest-", $name)))),
            )
        };
    }
    vec![
        route("GET /nodes/{node}/qemu/{vmid}/agent/file-read", READ, slow!(agent::file_read)).taking([
            string("file").required(),
            integer("offset").min(0).since(V9),
            integer("count").min(1).max(16 << 20).since(V9),
            boolean("decode").since(V9),
        ]),
        route("POST /nodes/{node}/qemu/{vmid}/agent/file-write", WRITE, slow!(agent::file_write)).taking([
            string("file").required(),
            string("content").length(61_440).required(),
            boolean("encode"),
        ]),
        route("POST /nodes/{node}/qemu/{vmid}/agent/exec", RUN, slow!(agent::exec))
            .taking([array("command").required(), string("input-data").length(65_536)]),
        route("GET /nodes/{node}/qemu/{vmid}/agent/exec-status", RUN, slow!(agent::exec_status))
            .taking([integer("pid").required()]),
        query!("POST", "ping"),
        query!("GET", "info"),
        query!("GET", "get-osinfo"),
        query!("GET", "get-fsinfo"),
        query!("GET", "get-host-name"),
        query!("GET", "network-get-interfaces"),
    ]
}
