//! Bootstrap and control plane by kubeadm, under cloud-init or Ignition.

use super::{
    BOOTSTRAP, CONTROL_PLANE, Object, Providers, WorkerConfig, control_plane_name, deletion,
    guest::{self, Setup},
    kube_vip::{self, ADMIN_CONF},
};
use crate::blueprint::{
    design::{Design, Distribution, Source},
    node::{Node, list, map},
};

const KUBE_VIP: &str = "/etc/kubernetes/manifests/kube-vip.yaml";
const SUPER_ADMIN_CONF: &str = "/etc/kubernetes/super-admin.conf";

const FLATCAR_UNITS: &str = "\
systemd:
  units:
    - name: kubeadm.service
      enabled: true
      dropins:
        - name: 10-flatcar.conf
          contents: |
            [Unit]
            Wants=containerd.service network-online.target
            After=containerd.service network-online.target
            [Service]
            Environment=PATH=/opt/bin:/usr/sbin:/usr/bin
";

/// A KubeadmConfig's spec, in the parts that a ClusterClass keeps apart.
pub struct Config {
    /// Everything but the users and the files.
    pub settings: Node,
    pub users: Node,
    pub files: Vec<Node>,
}

impl Config {
    fn spec(self) -> Node {
        self.settings.and(map! { "users": self.users, "files": Node::list(self.files) })
    }
}

pub(super) fn providers(design: &Design, machines: &Object) -> Providers {
    let spec = map! {
        "replicas": &design.control_plane.count,
        "version": &design.version,
        "machineTemplate": map! { "spec": map! { "deletion": deletion(), "infrastructureRef": machines.reference() } },
        "kubeadmConfigSpec": control_plane(design).spec(),
    };
    Providers {
        control_plane: Object::new(CONTROL_PLANE, "KubeadmControlPlane", control_plane_name(design), spec),
        worker_config: WorkerConfig {
            api_version: BOOTSTRAP,
            kind: "KubeadmConfig",
            template_kind: "KubeadmConfigTemplate",
            spec: worker(design).spec(),
        },
    }
}

pub fn control_plane(design: &Design) -> Config {
    let mut setup = setup(design);
    let mut afterwards = Vec::new();
    let mut registration = node_registration(design);
    if design.is_control_plane_schedulable {
        registration = registration.and(map! { "taints": Node::List(Vec::new()) });
        let script = include_str!("../scripts/serve-load-balancers.sh");
        let unlabel = Setup::script("/usr/local/sbin/serve-load-balancers", script, NODE_NAME);
        setup.files.extend(unlabel.files);
        afterwards.extend(unlabel.commands);
    }
    setup.files.extend(kube_vip::files(design, KUBE_VIP, ADMIN_CONF));
    if design.load_balancer.is_none() {
        let (lend, take_back) = lend_super_admin_conf();
        setup.commands.push(lend);
        afterwards.push(take_back);
    }
    let registration = map! { "nodeRegistration": registration };
    let settings = map! { "initConfiguration": &registration, "joinConfiguration": &registration };
    config(design, settings, setup, afterwards)
}

pub fn worker(design: &Design) -> Config {
    let settings = map! { "joinConfiguration": map! { "nodeRegistration": node_registration(design) } };
    config(design, settings, setup(design), Vec::new())
}

fn config(design: &Design, settings: Node, setup: Setup, afterwards: Vec<Node>) -> Config {
    let Setup { files, commands } = setup.with_ssh_keys(design);
    let (format, user) = if design.distribution == Distribution::Flatcar {
        let ignition = map! { "containerLinuxConfig": map! { "additionalConfig": FLATCAR_UNITS } };
        (map! { "format": "ignition", "ignition": ignition }, "core")
    } else {
        (map! {}, "root")
    };
    let commands =
        map! { "preKubeadmCommands": Node::list(commands), "postKubeadmCommands": Node::list(afterwards) };
    Config { settings: format.and(settings).and(commands), users: list![map! { "name": user }], files }
}

const NODE_NAME: &str = "{{ ds.meta_data.local_hostname }}";

/// cloud-init fills in `ds.meta_data` from the seed. Ignition has no templating, so there a script does it.
fn node_registration(design: &Design) -> Node {
    let (name, id, region, zone) = match design.distribution {
        Distribution::Flatcar => (None, "SEED_INSTANCE_ID", "SEED_REGION", "SEED_ZONE"),
        _ => (
            Some(NODE_NAME),
            "{{ ds.meta_data.instance_id }}",
            "{{ds.meta_data.region}}",
            "{{ds.meta_data.zone}}",
        ),
    };
    let labels = format!("topology.kubernetes.io/region={region},topology.kubernetes.io/zone={zone}");
    let arguments = list![
        map! { "name": "provider-id", "value": format!("proxmox://{id}") },
        map! { "name": "node-labels", "value": labels }
            .noted("The Proxmox CSI plugin finds a Node's host by these."),
    ];
    map! { "name": name, "kubeletExtraArgs": arguments }
}

/// What machines of both roles do before kubeadm.
fn setup(design: &Design) -> Setup {
    let mut setup = guest::downloads(design);
    if design.distribution == Distribution::Flatcar {
        setup =
            setup.then(Setup::script("/opt/bin/apply-seed", include_str!("../scripts/apply-seed.sh"), ""));
    } else if matches!(design.source, Source::Image { .. }) && design.baked.is_none() {
        let install = guest::install_kubernetes("{{ ds.meta_data.kubernetes_version }}");
        setup = setup.then(install.noted(
            "The registry must be the same as clusterConfiguration.imageRepository, if that is set.\n\
             Without the exit, cloud-init would go on to kubeadm and report that error instead.",
        ));
    }
    if design.network.pods.len() > 1 {
        let script = include_str!("../scripts/enable-dual-stack.sh");
        setup = setup.then(Setup::script("/usr/local/sbin/enable-dual-stack", script, "|| exit 1"));
    }
    setup
}

/// The commands before and after kubeadm that let kube-vip have `super-admin.conf` while `kubeadm init` runs.
fn lend_super_admin_conf() -> (Node, Node) {
    let swap = |from, to| format!("sed -i 's|path: {from}|path: {to}|' {KUBE_VIP}");
    let is_init = "grep -qs InitConfiguration /run/kubeadm/kubeadm.yaml /etc/kubeadm.yml";
    let has_succeeded = "test -f /run/cluster-api/bootstrap-success.complete";
    (
        Node::from(format!("if {is_init}; then {}; fi", swap(ADMIN_CONF, SUPER_ADMIN_CONF)))
            .noted("On the first machine admin.conf has no rights until kubeadm, which needs the address, is done."),
        Node::from(format!("{has_succeeded} && {}", swap(SUPER_ADMIN_CONF, ADMIN_CONF))).noted(
            "Nothing can revoke super-admin.conf, so kube-vip gives it back. The test keeps a failure of kubeadm's a failure.",
        ),
    )
}
