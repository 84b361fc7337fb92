//! A cluster's objects among those of its namespace. "Old" ones are CAPMOX's, and "new" ones are ours. Each new one
//! has the name of the old one that it replaces.

use std::collections::BTreeSet;

use super::{
    Found, Object, Vms,
    capmox::{ClusterSpec, spec_of},
    claims, references,
};
use crate::{
    api::{ADOPTED_ANNOTATION, HANDOVER_ANNOTATION},
    capi::CLONED_FROM_ANNOTATION,
    proxmox::Vmid,
};

pub(crate) struct Objects {
    pub cluster: Object,
    /// The others of the namespace, and the global address pools.
    pub others: Vec<Object>,
    /// The Secret that `--credentials` names.
    pub chosen_secret: Option<String>,
}

impl Objects {
    pub fn name(&self) -> &str {
        self.cluster.name()
    }

    pub fn namespace(&self) -> &str {
        self.cluster.text("/metadata/namespace")
    }

    pub fn all(&self, kind: &'static str) -> impl Iterator<Item = &Object> {
        self.others.iter().filter(move |object| object.kind() == kind)
    }

    pub fn get(&self, kind: &str, name: &str) -> Option<&Object> {
        self.others.iter().find(|object| object.kind() == kind && object.name() == name)
    }

    /// Those of a kind that belong to the cluster.
    pub fn own(&self, kind: &'static str) -> impl Iterator<Item = &Object> {
        self.all(kind).filter(|object| object.cluster_name() == Some(self.name()))
    }

    /// Those of a kind that an adoption of the cluster has made.
    pub fn made(&self, kind: &'static str) -> impl Iterator<Item = &Object> {
        self.all(kind).filter(|object| object.annotation(ADOPTED_ANNOTATION) == Some(self.name()))
    }

    /// Which way the cluster is being handed over, if it is.
    pub fn handover(&self) -> Option<&str> {
        self.cluster.annotation(HANDOVER_ANNOTATION)
    }

    /// Whether capve has the cluster or a machine of it. GitOps may have put some references back since.
    pub fn is_adopted(&self) -> bool {
        self.cluster.text("/spec/infrastructureRef/kind") == "PveCluster"
            || self.made("PveMachine").next().is_some()
    }

    pub fn old_cluster(&self) -> Option<&Object> {
        let namesake = self.get("ProxmoxCluster", self.cluster.text("/spec/infrastructureRef/name"));
        namesake.filter(|old| old.cluster_name().is_none_or(|name| name == self.name()))
    }

    pub fn new_cluster(&self) -> Option<&Object> {
        self.made("PveCluster").next()
    }

    pub fn control_plane(&self) -> Option<&Object> {
        self.get(
            self.cluster.text("/spec/controlPlaneRef/kind"),
            self.cluster.text("/spec/controlPlaneRef/name"),
        )
    }

    /// The control plane and the MachineDeployments.
    pub fn groups(&self) -> impl Iterator<Item = &Object> {
        self.own("MachineDeployment").chain(self.control_plane())
    }

    /// The Machines of either provider, each with the name of its infrastructure object.
    pub fn machines(&self) -> impl Iterator<Item = (&Object, &str)> {
        let is_either = |machine: &&Object| {
            matches!(machine.text("/spec/infrastructureRef/kind"), "ProxmoxMachine" | "PveMachine")
        };
        self.own("Machine")
            .filter(is_either)
            .map(|machine| (machine, machine.text("/spec/infrastructureRef/name")))
    }

    pub fn machine_of(&self, old: &Object) -> Option<&Object> {
        self.machines().find(|(_, name)| *name == old.name()).map(|(machine, _)| machine)
    }

    /// Cluster API's objects that name an infrastructure object, each before its owner.
    pub fn referrers(&self) -> impl Iterator<Item = &Object> {
        self.own("Machine").chain(self.own("MachineSet")).chain(self.groups()).chain([&self.cluster])
    }

    /// The templates that the cluster names. A MachineSet's that is long gone is left out.
    pub fn old_templates(&self) -> impl Iterator<Item = &Object> {
        let names: BTreeSet<_> = self.referrers().filter_map(references::template_name).collect();
        self.all("ProxmoxMachineTemplate").filter(move |template| names.contains(template.name()))
    }

    /// Whether new machines are made from the template `name`.
    pub fn is_in_use(&self, name: &str) -> bool {
        self.groups().any(|group| references::template_name(group) == Some(name))
    }

    /// A VM that was made from the ProxmoxMachineTemplate `name`, if possible one whose guest has named its NICs.
    pub fn sample_of<'a>(&self, name: &str, vms: &'a Vms) -> Option<&'a Found> {
        let made_from_it =
            self.own("ProxmoxMachine").filter(|it| it.annotation(CLONED_FROM_ANNOTATION) == Some(name));
        let samples = made_from_it.filter_map(|machine| vms.get(&vmid_of(machine)?)?.as_ref().ok());
        samples.min_by_key(|found| found.interfaces.is_empty())
    }

    /// The pools that CAPMOX has made from the ProxmoxCluster, whoever owns them now.
    pub fn old_pools(&self) -> Vec<&Object> {
        let names =
            self.old_cluster().and_then(|old| Some(spec_of::<ClusterSpec>(old).ok()?.all_pools(old.name())));
        names.into_iter().flatten().filter_map(|name| self.get("InClusterIPPool", &name)).collect()
    }

    /// The name of CAPMOX's credentials Secret, if that is in the cluster's namespace.
    pub fn old_secret_name(&self) -> Option<&str> {
        let reference = &self.old_cluster()?["spec"]["credentialsRef"];
        let is_here =
            reference["namespace"].as_str().is_none_or(|it| it.is_empty() || it == self.namespace());
        reference["name"].as_str().filter(|_| is_here)
    }

    /// The name of the Secret that capve is to use. `None` stands for the one given at its install.
    pub fn secret_name(&self) -> Option<&str> {
        let present = self.new_cluster().map(|cluster| cluster["spec"]["credentialsRef"]["name"].as_str());
        self.chosen_secret.as_deref().or(present.unwrap_or(self.old_secret_name()))
    }

    pub fn vmids(&self) -> impl Iterator<Item = Vmid> {
        self.own("ProxmoxMachine").filter_map(vmid_of)
    }

    /// All that an adoption changes or replaces.
    pub fn before_adoption(&self) -> Vec<&Object> {
        let machines = || self.own("ProxmoxMachine");
        let claims: Vec<_> = machines().flat_map(|old| claims::of(self, old)).collect();
        let addresses = claims.iter().filter_map(|claim| claims::address(self, claim));
        self.referrers()
            .chain(self.old_cluster())
            .chain(self.old_templates())
            .chain(machines())
            .chain(self.old_pools())
            .chain(claims.iter().copied().chain(addresses))
            .chain(self.old_secret_name().and_then(|name| self.get("Secret", name)))
            .collect()
    }
}

pub(super) fn vmid_of(old_machine: &Object) -> Option<Vmid> {
    old_machine["spec"]["virtualMachineID"].as_u64()?.try_into().ok().map(Vmid)
}
