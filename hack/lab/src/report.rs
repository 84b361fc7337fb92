//! What a failed scenario prints.

use crate::{Lab, Object};

impl Lab {
    /// The objects, Proxmox and the ends of the logs, as they are now.
    pub async fn report(&self) -> String {
        let mut report = format!("=== namespace {} of {}\n", self.namespace(), self.plane.name());
        for kind in ["Cluster", "KubeadmControlPlane", "MachineDeployment", "MachinePool", "Machine"] {
            report.extend(self.list(kind).await.unwrap_or_default().iter().map(unmet_conditions));
        }
        for kind in ["PveCluster", "PveMachinePool", "PveMachine"] {
            for object in self.list(kind).await.unwrap_or_default() {
                report += &format!("{kind} {}: {}\n", object.name(), object["status"]);
            }
        }

        report += "=== Proxmox\n";
        for vm in self.pve.vms() {
            report += &format!("VM {} {:?} on {}, running: {}\n", vm.vmid, vm.name(), vm.host, vm.running);
        }
        let calls = self.pve.calls();
        for call in &calls[calls.len().saturating_sub(12)..] {
            report += &format!("{:.1?} {} {} -> {:?}\n", call.at, call.method, call.path, call.status);
        }
        report.extend(self.pve.failed_joins().iter().map(|failure| format!("{failure}\n")));

        report += "=== logs\n";
        report.extend(self.controllers().iter().map(|controller| controller.process.log_tail(25)));
        report.extend(self.plane.processes().map(|process| match process.exit_status() {
            Some(status) => format!("{}ended with {status}\n", process.log_tail(10)),
            None => process.log_tail_about(self.namespace(), 3),
        }));
        report
    }
}

/// Cluster API sets a dozen conditions on each object, and words a message only for those that are amiss.
fn unmet_conditions(object: &Object) -> String {
    let mut lines = format!("{} {} {}\n", object.kind(), object.name(), object.text("/status/phase"));
    for condition in object.items("/status/conditions").iter().cloned().map(Object) {
        let [type_, status, message] = ["/type", "/status", "/message"].map(|field| condition.text(field));
        if !message.is_empty() {
            lines += &format!("  {type_}={status}: {:.300}\n", message.replace('\n', " "));
        }
    }
    lines
}
