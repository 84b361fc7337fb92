//! The clusterctl templates that a release has.

/// Displays and parses as clusterctl's `--flavor` takes it, and as `default`.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Flavor {
    Default,
    Static,
    DualStack,
    MachinePool,
    LoadBalancer,
    VmTemplate,
    Flatcar,
    #[strum(serialize = "k3s")]
    K3s,
    Talos,
    Topology,
}
