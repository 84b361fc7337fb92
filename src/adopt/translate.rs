//! CAPMOX's specs in our words, so that the VM which replaces an adopted one is made as CAPMOX would have made it.

use super::{
    Found, Object, Objects,
    capmox::{self, ClusterSpec, METRIC_ANNOTATIONS, MachineSpec, MatchPolicy, Nic, spec_of},
};
use crate::{
    api::{
        PveClusterSpec, PveMachineSpec,
        cluster::{Placement, SecretRef},
        hardware::{Cpu, Memory, RootDisk},
        machine::{BootstrapCheck, Settings},
        names::{Cidr, Name},
        network::{Interface, PoolAddress, PoolRef, Route, RoutingRule, Vrf},
        source::{CloneMode, Source, TagMatch, TemplateSelector},
        units::Size,
    },
    vm::Desired,
};

pub(super) struct Translator<'a> {
    objects: &'a Objects,
    old_cluster: &'a Object,
    spec: ClusterSpec,
    /// A machine's `allowedNodes` replace the cluster's, where our `hosts` choose among them. So if some machine has a
    /// host that the cluster lacks, the cluster's list goes to the machines instead.
    are_hosts_per_machine: bool,
}

impl<'a> Translator<'a> {
    pub fn new(objects: &'a Objects, old_cluster: &'a Object) -> Result<Self, String> {
        let spec: ClusterSpec = spec_of(old_cluster)?;
        let machines = objects.old_templates().chain(objects.own("ProxmoxMachine"));
        let mut hosts = machines.flat_map(spec_of::<MachineSpec>).flat_map(|machine| {
            let target = machine.target.filter(|_| !spec.allowed_nodes.is_empty());
            machine.allowed_nodes.into_iter().chain(target)
        });
        let are_hosts_per_machine = hosts.any(|host| !spec.allowed_nodes.contains(&host));
        Ok(Self { objects, old_cluster, spec, are_hosts_per_machine })
    }

    pub fn cluster(&self) -> PveClusterSpec {
        let ClusterSpec { control_plane_endpoint, allowed_nodes, scheduler_hints, dns_servers, .. } =
            &self.spec;
        // Without a list of hosts, CAPMOX checks no memory.
        let has_no_list = allowed_nodes.is_empty() && !self.are_hosts_per_machine;
        let max_memory_percent = scheduler_hints.memory_adjustment.or(has_no_list.then_some(0));
        PveClusterSpec {
            control_plane_endpoint: control_plane_endpoint
                .clone()
                .filter(|endpoint| endpoint.host().is_some()),
            credentials_ref: self.objects.secret_name().map(|name| SecretRef { name: name.into() }),
            hosts: if self.are_hosts_per_machine { Vec::new() } else { allowed_nodes.clone() },
            placement: max_memory_percent.map(|_| Placement { max_memory_percent }),
            nameservers: dns_servers.clone(),
            ..PveClusterSpec::default()
        }
    }

    /// The spec for a ProxmoxMachine or a ProxmoxMachineTemplate. `sample` is a VM that was made from it, and shows
    /// what CAPMOX leaves to the Proxmox template.
    pub fn machine(&self, old: &Object, sample: Option<&Found>) -> Result<PveMachineSpec, String> {
        let spec: MachineSpec = spec_of(old)?;
        let (interfaces, vrfs) =
            self.network(&spec.network, sample).map_err(|why| format!("{old}: {why}"))?;
        let sockets =
            sample.filter(|_| spec.num_cores.is_some()).map(|found| found.vm.config.count("sockets"));
        let disk = spec.disks.boot_volume.as_ref();
        let settings = Settings {
            clone: (spec.full == Some(false)).then_some(CloneMode::Linked),
            hosts: self.hosts(&spec),
            vmid_range: spec.vmid_range,
            resource_pool: spec.pool.clone(),
            storage: spec.storage.clone(),
            cpu: unless_empty(Cpu {
                cores: spec.num_cores,
                sockets: spec.num_sockets.or(sockets),
                model: None,
            }),
            memory: unless_zero(spec.memory_mib)
                .map(|mib| Memory { size: Some(Size(format!("{mib}Mi"))), minimum: None }),
            root_disk: unless_empty(RootDisk {
                device: disk.map(|disk| disk.disk.clone()),
                size: disk.map(|disk| Size(format!("{}Gi", disk.size_gb))),
                format: spec.format,
            }),
            interfaces,
            vrfs,
            notes: spec.description.clone(),
            tags: spec.tags.clone(),
            bootstrap_check: spec.checks.skip_qemu_guest_agent.then_some(BootstrapCheck::None),
            ..Settings::default()
        };
        let source = Source { template: Some(template(&spec)), image: None };
        let new = PveMachineSpec { source, settings, provider_id: None };
        match Desired::new(Default::default(), &new, &self.cluster()) {
            Ok(_) => Ok(new),
            Err(state) => Err(format!("{old} would not work as capve's: {}", state.detail)),
        }
    }

    /// An address from `pool`. With CAPMOX each pool that has a gateway gives a default route.
    pub fn address_from(&self, pool: PoolRef) -> PoolAddress {
        let found = self.objects.get(&pool.kind, &pool.name);
        let metric = METRIC_ANNOTATIONS.iter().find_map(|key| found?.annotation(key)?.trim().parse().ok());
        PoolAddress { pool, default_route: Some(true), metric }
    }

    fn hosts(&self, spec: &MachineSpec) -> Vec<Name> {
        match (&spec.target, &spec.allowed_nodes[..]) {
            (Some(target), _) => vec![target.clone()],
            (None, []) if self.are_hosts_per_machine => self.spec.allowed_nodes.clone(),
            (None, own) => own.to_vec(),
        }
    }

    fn network(
        &self,
        old: &capmox::Network,
        sample: Option<&Found>,
    ) -> Result<(Vec<Interface>, Vec<Vrf>), String> {
        let zone = old.zone.as_deref();
        let default_pools = self.spec.pools(self.old_cluster.name(), zone);
        let default_pools =
            default_pools.ok_or(format!("{} has no zone {}", self.old_cluster, zone.unwrap_or_default()))?;
        let nics = old.nics();
        let interface = |index| {
            let key = format!("net{index}");
            let nic = nics.iter().find(|nic| nic.key() == key).ok_or(format!(
                "its NICs leave out {key}, and capve numbers them without gaps: roll out a template that does too"
            ))?;
            Ok(self.interface(nic, &default_pools, sample.and_then(|found| name_in_guest(found, index))))
        };
        let interfaces = (0..nics.len()).map(interface).collect::<Result<Vec<_>, String>>()?;
        let member = |given: &String| {
            let by_order = given.strip_prefix("eth").and_then(|n| nics.get(n.parse::<usize>().ok()?));
            let index =
                by_order.map_or(given.as_str(), Nic::key).strip_prefix("net")?.parse::<usize>().ok()?;
            Some(interfaces.get(index)?.name.clone().unwrap_or(format!("eth{index}")))
        };
        let vrf = |old: &capmox::Vrf| Vrf {
            name: old.name.clone(),
            table: old.table,
            interfaces: old.interfaces.iter().map(|given| member(given).unwrap_or(given.clone())).collect(),
            routes: old.routes.iter().map(route).collect(),
            routing_policy: old.routing_policy.iter().map(rule).collect(),
        };
        let vrfs = old.vrfs.iter().map(vrf).collect();
        Ok((interfaces, vrfs))
    }

    fn interface(&self, nic: &Nic, [ipv4, ipv6]: &[Option<String>; 2], name: Option<String>) -> Interface {
        let default = |name: &Option<String>, is_wanted: bool| {
            let name = name.clone().filter(|_| is_wanted)?;
            Some(PoolRef { api_group: "ipam.cluster.x-k8s.io".into(), kind: "InClusterIPPool".into(), name })
        };
        let first = [
            nic.ipv4_pool_ref.clone().or(default(ipv4, nic.default_ipv4)),
            nic.ipv6_pool_ref.clone().or(default(ipv6, nic.default_ipv6)),
        ];
        let pools: Vec<_> = first.into_iter().flatten().chain(nic.ip_pool_ref.clone()).collect();
        Interface {
            name,
            bridge: nic.bridge.clone(),
            vlan: nic.vlan,
            mtu: nic.mtu,
            guest_mtu: nic.link_mtu,
            queues: nic.queues,
            model: nic.model.clone(),
            // CAPMOX never uses DHCP.
            dhcp4: pools.is_empty().then_some(false),
            dhcp6: None,
            addresses_from_pools: pools.into_iter().map(|pool| self.address_from(pool)).collect(),
            nameservers: nic.dns_servers.clone(),
            routes: nic.routes.iter().map(route).collect(),
            routing_policy: nic.routing_policy.iter().map(rule).collect(),
        }
    }
}

fn template(spec: &MachineSpec) -> TemplateSelector {
    let by_tags = spec.template_selector.as_ref().filter(|_| spec.template_id.is_none());
    TemplateSelector {
        name: None,
        vmid: spec.template_id,
        tags: by_tags.map(|selector| selector.match_tags.clone()).unwrap_or_default(),
        tag_match: by_tags.map(|selector| match selector.match_policy {
            MatchPolicy::Exact => TagMatch::Exact,
            MatchPolicy::UniqueSubset => TagMatch::Subset,
            MatchPolicy::BestSubset => TagMatch::Closest,
        }),
        snapshot: spec.snap_name.clone(),
    }
}

/// What the guest calls `net<index>`, unless that is our default. CAPMOX renames no NIC, and kube-vip or a CNI may
/// have been told the name that the kernel gave it.
fn name_in_guest(found: &Found, index: usize) -> Option<String> {
    let mac = found.vm.config.properties(&format!("net{index}")).model_and_mac()?.1.to_ascii_lowercase();
    // A later link with the same address is a bridge or a VLAN that borrows it.
    let name = &found.interfaces.iter().find(|link| link.mac.as_ref() == Some(&mac))?.name;
    let is_usable = regex::regex!("^[A-Za-z][A-Za-z0-9_-]{0,14}$").is_match(name);
    (is_usable && *name != format!("eth{index}")).then(|| name.clone())
}

fn route(old: &capmox::Route) -> Route {
    let to = network(old.to.as_deref().unwrap_or("default"), old.is6);
    Route { to, via: old.via.clone(), metric: old.metric, table: unless_zero(old.table) }
}

fn rule(old: &capmox::Rule) -> RoutingRule {
    let [from, to] = [&old.from, &old.to].map(|side| side.as_deref().map(|side| network(side, old.is6)));
    RoutingRule { from, to, table: unless_zero(old.table), priority: unless_zero(old.priority) }
}

fn network(text: &str, is6: Option<bool>) -> Cidr {
    match (text, is6) {
        ("default" | "all", Some(true)) => "::/0".into(),
        ("default" | "all", Some(false)) => "0.0.0.0/0".into(),
        _ => text.into(),
    }
}

/// CAPMOX takes 0 for no value.
fn unless_zero(number: Option<u32>) -> Option<u32> {
    number.and_then(unless_empty)
}

fn unless_empty<T: Default + PartialEq>(part: T) -> Option<T> {
    (part != T::default()).then_some(part)
}
