//! A dry run of placement: can each kind of machine be made, and do they all fit at once?
//!
//! Each group is first tried alone on every host. Then its replicas are placed one by one, on top of those of
//! the groups before it.

mod needs;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    Check, Finding,
    access::Access,
    bridges::{Attachment, Bridges},
    firewall::Firewalls,
    hosts::{check_cordons, check_failure_domains, check_names, check_refusals, check_seed_routes},
    manifest::{Cluster, Group},
    models, sizes,
};
use crate::{
    api::{Reason, State},
    datacenter::{self, Devices, Reservations, StorageFacts, Vm},
    proxmox::{Client, Host, Inventory, PciMapping, Result, Version, VmConfig, VmRef, privileges::Advice},
    vm::{
        Desired, Node,
        placement::{
            self, Placement, Resources,
            storage::{Purpose, Storages},
        },
        spec::{desired::Identity, source::Source},
    },
};

/// How many machines the dry run places in all. Each placement counts those before it, so without a limit the time
/// would grow with the square of the manifests.
const MAX_PLACED: u64 = 2000;

/// Without one of these, placement cannot see a template, a storage or a mapping that is there.
const TO_SEE: &[&str] = &["VM.Audit", "Datastore.Audit", "Mapping.Use"];

pub struct Examiner<'a, 'b> {
    client: &'a Client,
    version: Version,
    inventory: &'a Inventory,
    access: &'a mut Access<'b>,
    /// The machines placed so far, of every cluster.
    reservations: Reservations,
    placed: u64,
    is_cut_short: bool,
    /// Each host that may get a machine, with the storage for its seed.
    seed_targets: BTreeSet<(Host, String)>,
    // What Proxmox has answered, so that nothing is asked again for each group.
    bridges: Bridges,
    firewalls: Firewalls,
    cpu_types: HashMap<String, Option<Finding>>,
    vms: HashMap<VmRef, Option<Vm>>,
    missing_pools: HashMap<String, Option<Advice>>,
    mappings: Option<Vec<PciMapping>>,
    storage_facts: StorageFacts,
}

/// A group's spec, with the templates and devices that Proxmox has for it.
struct Case {
    desired: Desired,
    templates: Vec<Vm>,
    devices: Devices,
    storage_facts: StorageFacts,
    /// Empty, since the doctor has a check of its own for bridges, which can also tell why one is missing.
    bridges: datacenter::Bridges,
}

impl Case {
    fn resources<'a>(&'a self, inventory: &'a Inventory, reservations: &'a Reservations) -> Resources<'a> {
        let Self { templates, devices, storage_facts, bridges, .. } = self;
        Resources { inventory, templates, devices, reservations, storage_facts, bridges }
    }
}

impl<'a, 'b> Examiner<'a, 'b> {
    pub fn new(
        client: &'a Client,
        version: Version,
        inventory: &'a Inventory,
        access: &'a mut Access<'b>,
        storage_facts: StorageFacts,
    ) -> Self {
        Self {
            client,
            version,
            inventory,
            access,
            reservations: Reservations::default(),
            placed: 0,
            is_cut_short: false,
            seed_targets: BTreeSet::new(),
            bridges: Bridges::default(),
            firewalls: Firewalls::default(),
            cpu_types: HashMap::new(),
            vms: HashMap::new(),
            missing_pools: HashMap::new(),
            mappings: None,
            storage_facts,
        }
    }

    pub async fn examine(&mut self, cluster: &Cluster) -> Result<Vec<Finding>> {
        let domains = check_failure_domains(self.inventory, &cluster.spec);
        let hosts = domains.into_iter().chain(check_cordons(self.inventory, &cluster.spec));
        let mut findings: Vec<_> = hosts.map(|finding| finding.about(&cluster.name)).collect();
        for group in &cluster.groups {
            let identity = Identity {
                name: "any".into(),
                group: group.name.clone(),
                node: if group.is_load_balancer { Node::Never } else { Node::Awaited },
                is_control_plane: group.is_control_plane,
                ..Identity::default()
            };
            let found = match Desired::new(identity, &group.spec, &cluster.spec) {
                Ok(desired) => self.examine_group(cluster, group, desired).await?,
                Err(state) => vec![Finding::failed(Check::Machine, state)],
            };
            findings.extend(found.into_iter().map(|finding| finding.about(&group.name)));
        }
        Ok(findings)
    }

    /// The warnings that concern all groups together.
    pub async fn finish(self) -> impl Iterator<Item = Finding> + use<> {
        let message = format!("room was checked for the first {MAX_PLACED} machines only");
        let cut_short = self.is_cut_short.then(|| Finding::warning(Check::Capacity, message));
        cut_short.into_iter().chain(check_seed_routes(self.client, self.inventory, &self.seed_targets).await)
    }

    async fn examine_group(
        &mut self,
        cluster: &Cluster,
        group: &Group,
        desired: Desired,
    ) -> Result<Vec<Finding>> {
        let case = self.look_up(desired).await?;
        self.note_needs(group, &case.desired);
        let mut findings = Vec::from_iter(self.missing_pool(&case.desired).await?);
        findings.extend(self.check_hardware(group, &case).await?);
        let missing_group = self.firewalls.missing_group(self.client, &case.desired).await?;
        findings.extend(missing_group.clone());
        if matches!(case.desired.source, Source::Image(_)) && self.version < Version::IMPORTS_SINCE {
            let detail = format!(
                "source.image needs Proxmox {}: upgrade, or use source.template",
                Version::IMPORTS_SINCE
            );
            findings.push(Finding::failed(Check::Machine, State::invalid(detail)));
            return Ok(findings);
        }
        if let Err(state) = placement::choose_host(
            &case.desired,
            case.resources(self.inventory, &Reservations::default()),
            &[],
        ) {
            let check =
                if state.reason == Reason::WaitingForCapacity { Check::Capacity } else { Check::Machine };
            findings.push(Finding::failed(check, state).unless_lacking(TO_SEE));
            return Ok(findings);
        }

        let placements = self.placements(&case);
        let unfit = self.unfit_hosts(&case);
        let mut attachments = Vec::new();
        for placement in &placements {
            let (host, named) = (&placement.host, case.desired.seed_storage.as_deref());
            let seed_storage = self.choose(host, Purpose::Seed, named);
            self.seed_targets.extend(seed_storage.map(|storage| (host.clone(), storage)));
            let template = self.note_origin(&case, placement);
            // A group that is missing admits nothing, which the review would only repeat.
            if missing_group.is_none() {
                let review =
                    self.firewalls.review(self.client, group, &case.desired, &placement.origin, &template);
                findings.extend(review.await?);
            }
            let attachment = Attachment::new(&case.desired, &template, host);
            self.bridges.look_up(self.client, self.access, &attachment).await?;
            attachments.push(attachment);
        }
        findings.extend(self.bridges.missing(&attachments));
        findings.extend(self.bridges.hidden_subnet(cluster, group, &attachments));
        if !findings.iter().any(Finding::is_failure) {
            let hosts: Vec<_> = placements.iter().map(|placement| placement.host.as_str()).collect();
            findings.push(Finding::ok(Check::Machine, format!("can be made on {}", hosts.join(", "))));
            findings.extend(storage_choices(&placements));
        }
        findings.extend(unfit.into_iter().chain(self.fit_all(group, &case)));
        Ok(findings)
    }

    async fn check_hardware(&mut self, group: &Group, case: &Case) -> Result<Vec<Finding>> {
        let desired = &case.desired;
        let mut findings = models::check_devices(group, desired);
        match &desired.source {
            Source::Image(_) => findings.extend(sizes::check(group, desired, &VmConfig::default())),
            Source::Template(selector, _) => {
                let copies = case.templates.iter().filter(|vm| selector.accepts(vm));
                findings.extend(copies.flat_map(|vm| sizes::check(group, desired, &vm.config)));
            }
        }
        if let Some((name, host)) = desired.hardware.cpu_model.as_ref().zip(self.hosts(desired).first()) {
            if !self.cpu_types.contains_key(name) {
                self.cpu_types.insert(name.clone(), models::check_cpu_type(self.client, host, name).await?);
            }
            findings.extend(self.cpu_types[name].clone());
        }
        Ok(findings)
    }

    async fn look_up(&mut self, desired: Desired) -> Result<Case> {
        let (mut templates, mut devices) = (Vec::new(), Devices::default());
        if let Source::Template(selector, _) = &desired.source {
            templates = self.read(selector.candidates(self.inventory)).await?;
        }
        if !desired.hardware.devices.is_empty() {
            let running =
                self.inventory.vms.values().filter(|vm| vm.running == Some(true) && !vm.is_container);
            devices.holders = self.read(running.map(|vm| vm.at.clone()).collect()).await?;
            devices.mappings = match &self.mappings {
                Some(known) => known.clone(),
                None => self.mappings.insert(self.client.pci_mappings().await?).clone(),
            };
        }
        Ok(Case {
            desired,
            templates,
            devices,
            storage_facts: self.storage_facts.clone(),
            bridges: Default::default(),
        })
    }

    async fn read(&mut self, vms: Vec<VmRef>) -> Result<Vec<Vm>> {
        let mut found = Vec::new();
        for at in vms {
            if !self.vms.contains_key(&at) {
                self.vms.insert(at.clone(), Vm::read(self.client, &at).await?);
            }
            found.extend(self.vms[&at].clone());
        }
        Ok(found)
    }

    fn choose(&self, host: &Host, purpose: Purpose, named: Option<&str>) -> Option<String> {
        let storages = Storages { inventory: self.inventory, facts: &self.storage_facts, host };
        Some(storages.choose(purpose, named).ok()?.name.clone())
    }

    fn hosts(&self, desired: &Desired) -> Vec<&'a Host> {
        let inventory = self.inventory;
        inventory.hosts.keys().filter(|host| inventory.is_online(host) && desired.hosts.allow(host)).collect()
    }

    /// How the machine would be made on each host that can take it.
    fn placements(&self, case: &Case) -> Vec<Placement> {
        self.hosts(&case.desired).into_iter().filter_map(|host| self.place_on(case, host).ok()).collect()
    }

    fn place_on(&self, case: &Case, host: &Host) -> Result<Placement, State> {
        placement::try_host(&case.desired, case.resources(self.inventory, &Reservations::default()), host)
    }

    /// Warns of hosts that cannot take the machine. The controller skips those silently while another can.
    fn unfit_hosts(&self, case: &Case) -> Vec<Finding> {
        // A host in maintenance has a remark of its own.
        let is_open = |host: &&Host| {
            !case.desired.hosts.is_cordoned(host) && !self.inventory.hosts[*host].in_maintenance
        };
        let hosts = self.hosts(&case.desired).into_iter().filter(is_open);
        let refusals =
            check_refusals(hosts.filter_map(|host| Some((host, self.place_on(case, host).err()?))));
        let refusals = refusals.map(|finding| finding.unless_lacking(TO_SEE));
        refusals.chain(check_names(self.inventory, &case.desired.hosts.lists)).collect()
    }

    async fn missing_pool(&mut self, desired: &Desired) -> Result<Option<Finding>> {
        let Some(pool) = &desired.resource_pool else { return Ok(None) };
        if !self.missing_pools.contains_key(pool) {
            self.missing_pools.insert(pool.clone(), self.client.check_pool(pool).await?);
        }
        let advice = self.missing_pools[pool].clone();
        Ok(advice.map(|advice| Finding::advised(Check::Machine, Reason::InvalidConfiguration, advice)))
    }

    fn fit_all(&mut self, group: &Group, case: &Case) -> Option<Finding> {
        let replicas = group.replicas.min(MAX_PLACED - self.placed);
        for placed in 0..replicas {
            let resources = case.resources(self.inventory, &self.reservations);
            let vmid = placement::choose_vmid(&case.desired, resources, self.placed);
            match vmid.and_then(|vmid| Ok((vmid, placement::choose_host(&case.desired, resources, &[])?))) {
                Ok((vmid, Placement { host, share, .. })) => {
                    self.reservations.suppose(VmRef { host, vmid }, share);
                    self.placed += 1;
                }
                Err(state) => {
                    let detail = format!("only {placed} of {} fit: {}", group.replicas, state.detail);
                    return Some(Finding::failed(Check::Capacity, State { detail, ..state }));
                }
            }
        }
        self.is_cut_short |= replicas < group.replicas;
        (replicas > 0).then(|| Finding::ok(Check::Capacity, format!("there is room for {replicas}")))
    }
}

/// The storages that no field names, and why they would be chosen. Hosts are named only where they differ.
fn storage_choices(placements: &[Placement]) -> Vec<Finding> {
    let mut hosts_by_choice = BTreeMap::<_, Vec<_>>::new();
    for Placement { host, storage_choices, .. } in placements {
        for choice in storage_choices {
            hosts_by_choice.entry(choice).or_default().push(host.as_str());
        }
    }
    let finding = |(choice, hosts): (&String, Vec<&str>)| match hosts.len() == placements.len() {
        true => Finding::ok(Check::Storage, choice),
        false => Finding::ok(Check::Storage, format!("{choice} (on {})", hosts.join(", "))),
    };
    hosts_by_choice.into_iter().map(finding).collect()
}
