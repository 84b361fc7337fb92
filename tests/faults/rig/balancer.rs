//! The load balancer's guest, and what must hold of it.

use std::sync::Weak;

use capve::{
    api::{PveCluster, PveMachine},
    capi::CONTROL_PLANE_LABEL,
    load_balancer::PROGRAM,
};
use pve_sim::{Boot, ExecResult, Script};
use serde_json::Value;

use super::{Parts, Rig, json::Meta};

/// The config that one guest's HAProxy has been given.
#[derive(Clone, Default)]
pub struct Loaded {
    digest: String,
    text: String,
}

pub fn is_balancer(boot: &Boot) -> bool {
    boot.user_data().contains(PROGRAM)
}

/// Has the guest answer as `capve-haproxy` does.
pub fn equip(script: Script, boot: &Boot, rig: Weak<Parts>) -> Script {
    let incarnation = boot.incarnation;
    script.on_exec(move |exec| {
        let rig = rig.upgrade().filter(|_| exec.command[0] == PROGRAM)?;
        let mut balancers = rig.balancers.lock();
        let loaded = balancers.entry(incarnation).or_default();
        if exec.command[1] == "apply" {
            *loaded =
                Loaded { digest: exec.command[2].clone(), text: String::from_utf8_lossy(&exec.input).into() };
        }
        Some(ExecResult { stdout: format!("{:0>16} 1\n", loaded.digest), ..ExecResult::default() })
    })
}

/// Every load balancer that a cluster ever has must boot with the endpoint's address.
pub fn check_address(rig: &Parts, boot: &Boot) {
    let network = boot.seed.as_ref().and_then(|seed| seed.text("network-config")).unwrap_or_default();
    let holds_endpoint = |cluster: &Value| {
        boot.name == name(cluster)
            && network.contains(&format!("{}/", cluster["spec"]["controlPlaneEndpoint"]["host"].text()))
    };
    if !rig.kube.all_json::<PveCluster>().iter().any(|cluster| holds_endpoint(cluster)) {
        rig.referee
            .lock()
            .object(format!("a load balancer has the endpoint's address: VM {} has not", boot.vmid));
    }
}

/// Whether the cluster's load balancer forwards to its control-plane machines, and to no others.
pub fn serves(rig: &Rig, cluster: &Value) -> bool {
    let vm = rig.vm(&cluster.beside(&name(cluster)));
    let loaded = vm.and_then(|vm| rig.balancers.lock().get(&vm.incarnation).cloned()).unwrap_or_default();
    let servers = loaded.text.lines().filter_map(|line| line.trim().strip_prefix("server "));
    let mut servers: Vec<_> =
        servers.filter_map(|line| line.split(' ').nth(1)?.strip_suffix(":6443")).collect();
    let machines = rig.kube.all_json::<PveMachine>();
    let backends = machines.iter().filter(|machine| machine.label(CONTROL_PLANE_LABEL).is_some());
    // The first address is the hostname.
    let mut wanted: Vec<_> =
        backends.filter_map(|machine| machine["status"]["addresses"][1]["address"].as_str()).collect();
    servers.sort_unstable();
    wanted.sort_unstable();
    cluster.condition("LoadBalancerReady")["status"] == "True" && servers == wanted
}

fn name(cluster: &Value) -> String {
    format!("{}-lb", cluster.name())
}
