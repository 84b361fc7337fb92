//! MachineHealthChecks, without which Cluster API replaces nothing.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    CustomResource, ResourceExt,
    core::{Selector, SelectorExt},
};
use serde::{Deserialize, Serialize};

use super::Machine;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "cluster.x-k8s.io",
    version = "v1beta2",
    kind = "MachineHealthCheck",
    namespaced,
    schema = "disabled"
)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineHealthCheckSpec {
    pub cluster_name: String,
    pub selector: LabelSelector,
}

impl MachineHealthCheck {
    pub fn covers(&self, machine: &Machine) -> bool {
        self.spec.cluster_name == machine.spec.cluster_name
            && Selector::try_from(self.spec.selector.clone())
                .is_ok_and(|selector| selector.matches(machine.labels()))
    }
}
