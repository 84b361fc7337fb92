//! What the Proxmox CSI plugin is granted. Its token lives in the workload cluster, so it has a user of its own.

use super::plan::{Plan, RoleGrant};

/// The five that the plugin's manual lists, and `Sys.Audit`, which reading a host's or the cluster's status takes.
/// Proxmox 8 and 9 have them all.
const PRIVILEGES: &[&str] = &[
    "Datastore.Allocate",
    "Datastore.AllocateSpace",
    "Datastore.Audit",
    "Sys.Audit",
    "VM.Audit",
    "VM.Config.Disk",
];

/// A token for `cluster`, with volumes on `storage` for the VMs in `pool`, or for all VMs.
pub(super) fn plan(cluster: &str, storage: &str, pool: Option<&str>) -> Plan {
    let vms = pool.map_or("/vms".into(), |pool| format!("/pool/{pool}"));
    Plan {
        user: super::csi_user(cluster),
        comment: "Proxmox CSI plugin",
        pool: pool.map(str::to_owned),
        storage: None,
        roles: vec![RoleGrant {
            name: "CapveCsi",
            purpose: "make volumes and attach them to VMs",
            privileges: PRIVILEGES,
            paths: vec!["/".into(), "/nodes".into(), vms, format!("/storage/{storage}")],
        }],
        token_name: "csi".into(),
        existing_tokens: Vec::new(),
    }
}
