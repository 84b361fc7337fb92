//! Checks the firewall that a machine would have: that its security groups exist, and that it cuts nothing off.

use std::collections::{HashMap, hash_map::Entry};

use ipnet::IpNet;

use super::{Check, Finding, manifest::Group};
use crate::{
    proxmox::{Client, Firewall, Result, VmConfig, VmRef},
    vm::{
        Desired,
        record::Origin,
        spec::{firewall, network::StaticAddress},
    },
};

/// What Proxmox has answered, so that nothing is asked again for each group.
#[derive(Default)]
pub struct Firewalls {
    security_groups: Option<Vec<String>>,
    /// By the template, if there is one, and the security groups that are wanted.
    known: HashMap<(Option<VmRef>, Vec<String>), Firewall>,
}

impl Firewalls {
    pub async fn missing_group(&mut self, client: &Client, desired: &Desired) -> Result<Option<Finding>> {
        if desired.security_groups.is_empty() {
            return Ok(None);
        }
        let existing = match &self.security_groups {
            Some(known) => known,
            None => self.security_groups.insert(client.security_groups().await?),
        };
        Ok(firewall::check_groups(desired, existing)
            .err()
            .map(|state| Finding::failed(Check::Firewall, state)))
    }

    /// The warnings that the controller would give for a VM that is made from `origin`, with the config `template`.
    pub async fn review(
        &mut self,
        client: &Client,
        group: &Group,
        desired: &Desired,
        origin: &Origin,
        template: &VmConfig,
    ) -> Result<Vec<Finding>> {
        if firewall::filtered_nics(desired, template).is_empty() {
            return Ok(Vec::new());
        }
        let (at, wanted) = match origin {
            Origin::Template(at) => (Some(at), &desired.security_groups),
            Origin::Image { .. } => (None, &desired.security_groups),
        };
        let known = match self.known.entry((at.cloned(), wanted.clone())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(client.firewall(at, wanted).await?),
        };
        let review = firewall::review(desired, template, &static_addresses(group), known);
        Ok(review.warnings.iter().map(|warning| Finding::warning(Check::Firewall, warning)).collect())
    }
}

/// An address for each NIC that will have a static one. Its value does not count: the controller adds it to any filter.
fn static_addresses(group: &Group) -> Vec<StaticAddress> {
    let nics = group.spec.settings.interfaces.iter().enumerate();
    let from_pools = nics.filter(|(_, nic)| !nic.addresses_from_pools.is_empty()).map(|(index, _)| index);
    let address = |interface| StaticAddress {
        interface,
        address: IpNet::default(),
        gateway: None,
        default_route: None,
        metric: None,
    };
    from_pools.chain(group.is_load_balancer.then_some(0)).map(address).collect()
}
