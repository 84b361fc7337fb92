//! The specs of our own kinds, and the address pools that they name.

use super::{CLUSTER_LABEL, Object};
use crate::{
    api::{cluster::DEFAULT_API_PORT, source::CloneMode},
    blueprint::{
        design::{AddressPool, Design, Distribution, Group, Source},
        node::{Node, list, map},
    },
};

/// A PveCluster's spec.
pub fn cluster(design: &Design) -> Node {
    let proxmox = &design.proxmox;
    let load_balancer = design.load_balancer.as_ref().map(|subnet| {
        let machine = map! {
            "source": source(design),
            "storage": &proxmox.storage,
            "interfaces": list![interface(design)],
        };
        map! { "prefix": &subnet.prefix, "gateway": &subnet.gateway, "machine": machine }
    });
    map! {
        "controlPlaneEndpoint": map! { "host": &design.endpoint, "port": u32::from(DEFAULT_API_PORT) },
        "credentialsRef": proxmox.credentials_secret.as_ref().map(|name| map! { "name": name }),
        "region": &proxmox.region,
        "hosts": &proxmox.hosts,
        "resourcePool": &proxmox.resource_pool,
        "seedStorage": &proxmox.file_storage,
        "nameservers": &design.network.nameservers,
        "loadBalancer": load_balancer,
    }
}

/// A PveMachine's spec.
pub fn machine(design: &Design, group: &Group) -> Node {
    let pools = Node::list(address_pools(design).iter().map(Object::reference));
    let baked = design.baked.as_ref();
    map! {
        "source": baked.map_or_else(|| source(design), |baked| map! { "template": map! { "name": &baked.name } }),
        "clone": baked.filter(|baked| baked.clone == CloneMode::Linked).map(|_| "Linked"),
        "storage": &design.proxmox.storage,
        "cpu": map! { "cores": &group.cores, "sockets": &group.sockets },
        "memory": map! { "size": &group.memory },
        "rootDisk": map! { "size": &group.disk },
        "interfaces": list![interface(design).and(map! { "addressesFromPools": pools })],
        // Talos has no package manager; its image brings the agent.
        "installGuestAgent": matches!(design.distribution, Distribution::Talos { .. }).then_some(false),
    }
}

pub fn source(design: &Design) -> Node {
    match &design.source {
        Source::Image { url, checksum } => {
            map! { "image": map! { "url": url, "checksum": checksum, "storage": &design.proxmox.file_storage } }
        }
        Source::Template(selector) => map! { "template": selector },
    }
}

fn interface(design: &Design) -> Node {
    let bridge = &design.network.bridge;
    // With every field switched off the item would be null, so it has the name that it would get anyway.
    let name = matches!(bridge, Node::Switched(..)).then_some("eth0");
    map! { "name": name, "bridge": bridge, "vlan": &design.network.vlan }
}

pub(super) fn address_pools(design: &Design) -> Vec<Object> {
    let object = |pool: &AddressPool| Object {
        api_version: "ipam.cluster.x-k8s.io/v1alpha2",
        kind: "InClusterIPPool",
        name: format!("{}-{}", design.name, pool.family).into(),
        labels: Node::map([(CLUSTER_LABEL, (&design.name).into())]),
        spec: map! {
            "addresses": &pool.ranges,
            "excludedAddresses": &pool.excluded,
            "prefix": &pool.subnet.prefix,
            "gateway": &pool.subnet.gateway,
        },
    };
    design.network.pools.iter().map(object).collect()
}
