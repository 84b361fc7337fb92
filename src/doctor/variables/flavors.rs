//! Tells from a cluster's objects which flavor they were generated from.

use serde_json::Value;

use crate::blueprint::Flavor;

/// The flavors whose marks `objects` bear: several if features are combined, and none without a Cluster.
pub fn resembling(objects: &[Value]) -> Vec<Flavor> {
    let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
    let has =
        |kind, pointer| of_kind(kind).filter_map(|object| object.pointer(pointer)).any(|it| !it.is_null());
    if !has("Cluster", "") {
        return Vec::new();
    }
    if has("Cluster", "/spec/topology") {
        return vec![Flavor::Topology];
    }
    let pools = of_kind("InClusterIPPool").count();
    let has_ignition = has("KubeadmControlPlane", "/spec/kubeadmConfigSpec/ignition");
    let clones = has("PveMachineTemplate", "/spec/template/spec/source/template");
    let marks = [
        (Flavor::Static, pools == 1),
        (Flavor::DualStack, pools > 1),
        (Flavor::MachinePool, has("MachinePool", "")),
        (Flavor::LoadBalancer, has("PveCluster", "/spec/loadBalancer")),
        (Flavor::VmTemplate, clones && !has_ignition),
        (Flavor::Flatcar, has_ignition),
        (Flavor::K3s, has("KThreesControlPlane", "")),
        (Flavor::Talos, has("TalosControlPlane", "")),
    ];
    let flavors: Vec<_> =
        marks.into_iter().filter_map(|(flavor, is_marked)| is_marked.then_some(flavor)).collect();
    if flavors.is_empty() { vec![Flavor::Default] } else { flavors }
}
