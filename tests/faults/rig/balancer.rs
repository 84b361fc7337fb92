//! The load balancer's guest, and what must hold of it.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Arc, Weak},
};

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
    is_stopped: bool,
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
            (loaded.digest, loaded.text) =
                (exec.command[2].clone(), String::from_utf8_lossy(&exec.input).into());
        }
        Some(ExecResult { stdout: format!("{:0>16} 1\n", loaded.digest), ..ExecResult::default() })
    })
}

/// Every load balancer that a cluster ever has must boot with the endpoint's address.
pub fn check_address(rig: &Parts, boot: &Boot) {
    // A person's copy has a seed that was made for another VMID, and may boot long after its cluster is gone.
    if !boot
        .config
        .values()
        .any(|value| value.contains(":iso/") && value.contains(&format!("-{}-", boot.vmid)))
    {
        return;
    }
    let network = boot.seed.as_ref().and_then(|seed| seed.text("network-config")).unwrap_or_default();
    let holds_endpoint = |cluster: &Value| {
        network.contains(&format!("{}/", cluster["spec"]["controlPlaneEndpoint"]["host"].text()))
    };
    if !rig.kube.all_json::<PveCluster>().iter().any(|cluster| holds_endpoint(cluster)) {
        rig.referee
            .lock()
            .object(format!("a load balancer has the endpoint's address: VM {} has not", boot.vmid));
    }
}

impl Rig {
    /// Closes the port of the cluster's present load balancer.
    pub fn stop_haproxy(&self, cluster: &str) {
        let vm = self.vm(&format!("{cluster}-lb")).expect("the cluster has a load balancer");
        self.balancers.lock().entry(vm.incarnation).or_default().is_stopped = true;
    }

    /// Whether a load balancer accepts connections at `address`.
    pub(super) fn is_listening(&self, address: SocketAddr) -> bool {
        let has_it = |cluster: &Arc<Value>| {
            cluster["spec"]["controlPlaneEndpoint"]["host"] == address.ip().to_string()
        };
        let cluster = self.kube.all_json::<PveCluster>().into_iter().find(has_it);
        let vm = cluster.and_then(|cluster| self.vm(&format!("{}-lb", cluster.id()))).filter(|vm| vm.running);
        vm.is_some_and(|vm| self.balancers.lock().get(&vm.incarnation).is_some_and(|it| !it.is_stopped))
    }

    /// The addresses that the cluster's load balancer forwards the API port to.
    pub fn backends(&self, cluster: &str) -> BTreeSet<String> {
        let vm = self.vm(&format!("{cluster}-lb"));
        let loaded =
            vm.and_then(|vm| self.balancers.lock().get(&vm.incarnation).cloned()).unwrap_or_default();
        let servers = loaded.text.lines().filter_map(|line| line.trim().strip_prefix("server "));
        servers.filter_map(|line| Some(line.split(' ').nth(1)?.strip_suffix(":6443")?.into())).collect()
    }

    /// Whether it forwards to the control-plane machines, and to no others.
    pub fn has_right_backends(&self, cluster: &str) -> bool {
        let machines = self.kube.all_json::<PveMachine>();
        let wanted = machines.iter().filter(|machine| machine.label(CONTROL_PLANE_LABEL).is_some());
        // The first address is the hostname.
        let wanted = wanted.filter_map(|machine| machine["status"]["addresses"][1]["address"].as_str());
        self.backends(cluster) == wanted.map(Into::into).collect()
    }
}

pub fn serves(rig: &Rig, cluster: &Value) -> bool {
    cluster.condition("LoadBalancerReady")["status"] == "True" && rig.has_right_backends(&cluster.id())
}
