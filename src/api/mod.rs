//! Our kinds, and the words they report in. No I/O.

#![expect(clippy::duplicated_attributes, reason = "printer columns may have the same type")]

pub mod cluster;
pub mod conditions;
pub mod crds;
pub(crate) mod failure;
pub mod hardware;
pub mod machine;
pub mod names;
pub mod network;
pub mod pool;
pub mod report;
pub mod source;
pub mod template;
pub mod units;

pub use cluster::{PveCluster, PveClusterSpec, PveClusterStatus};
pub use conditions::{ConditionType, Reason, State};
pub use machine::{PveMachine, PveMachineSpec, PveMachineStatus};
pub use pool::{PveMachinePool, PveMachinePoolSpec, PveMachinePoolStatus};
pub use template::{PveClusterTemplate, PveMachinePoolTemplate, PveMachineTemplate};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The group of our kinds.
pub const GROUP: &str = "infrastructure.cluster.x-k8s.io";

/// Holds a machine's [`Record`](crate::vm::Record).
pub const RECORD_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/record";

/// Set by a person, to let go of a VM that cannot be removed.
pub const ABANDON_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/abandon";

/// The name of the credentials Secret in use, so that clean-up can find it when the spec no longer says.
/// It is empty for the Secret given at install.
pub const CREDENTIALS_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/credentials";

/// Lists the values in a machine's spec that it has from its group, as opposed to those that a person set on it.
pub(crate) const INHERITED_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/inherited";

/// On a PveMachine: the Proxmox host that its VM is on.
pub(crate) const HOST_LABEL: &str = "pve.infrastructure.cluster.x-k8s.io/host";

/// On the object that was changed to have a drained machine replaced. It holds the value that the change displaced.
pub(crate) const REPLACING_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/replacing";

/// On a PveCluster, followed by a machine's UUID: a VM that waits for its dead host.
pub(crate) const STRANDED_ANNOTATION_PREFIX: &str = "stranded.pve.infrastructure.cluster.x-k8s.io/";

/// On an IPAddressClaim, in place of an owner reference: `kind/name` of what uses its address.
pub(crate) const HOLDER_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/held-by";

/// On an adopted PveMachine: the names of its IPAddressClaims in the order of its pools, with commas between.
pub(crate) const CLAIMS_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/claims";

/// On all that `capve adopt` makes: the name of the cluster that it is for.
pub(crate) const ADOPTED_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/adopted-for";

/// On a Cluster that `capve adopt` has paused, until it is done.
pub(crate) const HANDOVER_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/handover";

/// Marks the PveMachine that is a cluster's load balancer. Unlike its owner reference, it survives a restore.
pub const LOAD_BALANCER_LABEL: &str = "pve.infrastructure.cluster.x-k8s.io/load-balancer";

/// On all that `capve up` makes: the name of the cluster that it is for.
pub(crate) const MADE_FOR_LABEL: &str = "pve.infrastructure.cluster.x-k8s.io/made-for";

/// On a Cluster: what `capve up` was last told about it.
pub(crate) const RECIPE_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/recipe";

/// On a Secret: the ID of the token in it, if `capve up` made that token for this cluster alone.
pub(crate) const OWN_TOKEN_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/own-token";

/// Marks an IPAddressClaim whose address an abandoned VM may still hold, and names that VM.
pub(crate) const ABANDONED_VM_ANNOTATION: &str = "pve.infrastructure.cluster.x-k8s.io/abandoned-vm";

/// Keeps one of our objects until what it stands for is gone.
pub const FINALIZER: &str = "pve.infrastructure.cluster.x-k8s.io/cleanup";

/// Keeps a credentials Secret for the PveCluster `name`. Each has its own, so that clusters which share a Secret need
/// not know of one another.
pub(crate) fn secret_finalizer(name: &str) -> String {
    format!("pve.{GROUP}/cluster-{}", hex::encode(&Sha256::digest(name)[..6]))
}

/// How far an object has come, in the terms of Cluster API's contract.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Initialization {
    /// The infrastructure exists. Once true, it stays true.
    #[serde(default)]
    pub provisioned: bool,
}
