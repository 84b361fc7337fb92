//! The hosts that a machine may use: by its own list, its cluster's, its failure domain, and maintenance.

use super::desired::Identity;
use crate::{
    api::{
        PveClusterSpec,
        cluster::{FailureDomain, Maintenance},
        names::Name,
    },
    proxmox::Host,
};

/// Which hosts a VM may be placed on.
#[derive(Clone, Debug, Default)]
pub struct HostRules {
    /// The lists that a host must be in, each with the field that it comes from.
    pub lists: Vec<(String, Vec<Name>)>,
    /// How many of the lists are not a failure domain's.
    own_lists: usize,
    /// The failure domains that the VM may be in, with their hosts.
    domains: Vec<(String, Vec<Name>)>,
    /// All the failure domains that take control planes.
    control_plane_domains: Vec<FailureDomain>,
    maintenance: Vec<Maintenance>,
}

impl HostRules {
    pub(super) fn new(identity: &Identity, machine_hosts: &[Name], cluster: &PveClusterSpec) -> Self {
        let wanted = |name: &String| identity.domains.is_empty() || identity.domains.contains(name);
        let domains = cluster.failure_domains.iter().filter(|domain| wanted(&domain.name));
        let domains: Vec<_> = domains.map(|domain| (domain.name.clone(), domain.hosts.clone())).collect();
        let given = [("the PveCluster's hosts", &cluster.hosts[..]), ("the machine's hosts", machine_hosts)];
        let given = given.into_iter().filter(|(_, hosts)| !hosts.is_empty());
        let mut lists: Vec<_> = given.map(|(field, hosts)| (field.to_owned(), hosts.to_vec())).collect();
        let own_lists = lists.len();
        if !identity.domains.is_empty() {
            let field = format!("the PveCluster's failure domain {}", identity.domains.join(" or "));
            lists.push((field, domains.iter().flat_map(|(_, hosts)| hosts.clone()).collect()));
        }
        let open = cluster.failure_domains.iter().filter(|domain| domain.control_plane != Some(false));
        let control_plane_domains = open.cloned().collect();
        Self { lists, own_lists, domains, control_plane_domains, maintenance: cluster.maintenance.clone() }
    }

    /// The rules of a control-plane machine in each failure domain that it could be given.
    pub(crate) fn in_each_domain(&self) -> impl Iterator<Item = Self> {
        self.control_plane_domains.iter().map(|domain| {
            let mut rules = self.clone();
            rules.lists.truncate(self.own_lists);
            rules
                .lists
                .push((format!("the PveCluster's failure domain {}", domain.name), domain.hosts.clone()));
            rules
        })
    }

    fn maintenance_of(&self, host: &Host) -> impl Iterator<Item = &Maintenance> {
        self.maintenance.iter().filter(|entry| entry.host.is(host.as_str()))
    }

    pub(crate) fn is_cordoned(&self, host: &Host) -> bool {
        self.maintenance_of(host).next().is_some()
    }

    pub(crate) fn is_drained(&self, host: &Host) -> bool {
        self.maintenance_of(host).any(|entry| entry.drain == Some(true))
    }

    pub fn allow(&self, host: &Host) -> bool {
        self.lists.iter().all(|(_, hosts)| names(hosts, host))
    }

    pub fn domain_of(&self, host: &Host) -> Option<&str> {
        self.domains.iter().find(|(_, hosts)| names(hosts, host)).map(|(name, _)| name.as_str())
    }
}

fn names(list: &[Name], host: &Host) -> bool {
    list.iter().any(|name| name.is(host.as_str()))
}
