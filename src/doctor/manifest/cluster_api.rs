//! What Cluster API would refuse in its own objects, for the fields that the templates fill from variables.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::{objects::name, spelling::is_cluster_api, texts};

static OBJECT_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$").expect("it is valid")
});
static VERSION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^v?\d+\.\d+\.\d+([-+][\w.+-]+)?$").expect("it is valid"));

/// How kubeadm sets a machine up.
#[derive(Clone, Debug, Default)]
pub struct Kubeadm {
    pub is_control_plane: bool,
    /// The preflight checks that it is told to ignore on each machine.
    pub ignored_checks: Vec<String>,
}

impl Kubeadm {
    /// How the machines of `user`, a control plane, deployment, pool or Machine, run kubeadm, if they do.
    pub(super) fn of(user: &Value) -> Option<Self> {
        let spec = &user["spec"];
        if user["kind"] == "KubeadmControlPlane" {
            let ignored =
                |step: &str| &spec["kubeadmConfigSpec"][step]["nodeRegistration"]["ignorePreflightErrors"];
            let joins = spec["replicas"].as_u64().is_some_and(|replicas| replicas > 1);
            let is_ignored_on_join = |check: &&str| {
                texts(ignored("joinConfiguration"))
                    .any(|other| other == "all" || other.eq_ignore_ascii_case(check))
            };
            let checks =
                texts(ignored("initConfiguration")).filter(|check| !joins || is_ignored_on_join(check));
            return Some(Self { is_control_plane: true, ignored_checks: checks.map(Into::into).collect() });
        }
        let is_kubeadm = |machine: &Value| {
            machine["bootstrap"]["configRef"]["kind"].as_str().is_some_and(|kind| kind.starts_with("Kubeadm"))
        };
        (is_kubeadm(spec) || is_kubeadm(&spec["template"]["spec"])).then(Self::default)
    }

    pub(crate) fn enforces(&self, check: &str) -> bool {
        let is_ignored = |name: &String| name.eq_ignore_ascii_case(check) || name.eq_ignore_ascii_case("all");
        self.is_control_plane && !self.ignored_checks.iter().any(is_ignored)
    }
}

pub fn check(object: &Value) -> Vec<String> {
    let Some(kind) = object["kind"].as_str().filter(|_| is_cluster_api(object)) else { return Vec::new() };
    let (spec, mut problems) = (&object["spec"], Vec::new());
    if !object["metadata"]["generateName"].is_string() && !OBJECT_NAME.is_match(name(object)) {
        problems.push("metadata.name must be lower-case letters, digits, - and . only".to_owned());
    }
    if kind == "Cluster" && name(object).len() > 63 {
        problems.push("metadata.name must be at most 63 characters long".to_owned());
    }
    let (replicas, version) = match kind {
        "Cluster" => ("/spec/topology/controlPlane/replicas", "/spec/topology/version"),
        "KubeadmControlPlane" => ("/spec/replicas", "/spec/version"),
        "MachineDeployment" | "MachinePool" | "MachineSet" => {
            ("/spec/replicas", "/spec/template/spec/version")
        }
        _ => return problems,
    };
    let field = |pointer: &str| pointer[1..].replace('/', ".");
    if object.pointer(version).is_some_and(|given| !given.as_str().is_some_and(|text| VERSION.is_match(text)))
    {
        problems.push(format!("{} must be a whole Kubernetes version, such as v1.36.4", field(version)));
    }
    let is_our_class = super::variable(&spec["topology"]["variables"], "pveCluster").is_some();
    let is_kubeadm = kind == "KubeadmControlPlane" || is_our_class;
    let has_own_etcd =
        is_kubeadm && spec["kubeadmConfigSpec"]["clusterConfiguration"]["etcd"]["external"].is_null();
    let mend = match object.pointer(replicas).map(Value::as_u64) {
        Some(None) => Some("must be a whole number, without quotes"),
        Some(Some(0)) if is_kubeadm => Some("must be at least 1"),
        Some(Some(count)) if has_own_etcd && count % 2 == 0 => {
            Some("must be odd, for etcd's quorum: 1, 3 or 5")
        }
        _ => None,
    };
    problems.extend(mend.map(|mend| format!("{} {mend}", field(replicas))));
    problems
}
