//! Checks the token's privileges.
//!
//! The other checks note here which roles a machine needs, and on which paths. At the end Proxmox is asked once
//! for each path what the token may do there.

mod mend;
mod shortfall;

use std::collections::{BTreeSet, HashSet};

use super::{Check::Privileges, Finding, manifest::Cluster};
use crate::{
    api::{Reason, State},
    proxmox::{
        Client, Inventory, Permissions, Result, Version,
        privileges::{self, FILE_STORAGE, Feature, Role, Scope},
    },
};

pub struct Access<'a> {
    client: &'a Client,
    version: Version,
    /// The token's privileges on the top paths, and on each path that has an entry in Proxmox's access list.
    listed: Permissions,
    needs: Vec<Need>,
    /// The role's name and the paths of each need, so that none is noted twice.
    noted: HashSet<(&'static str, Vec<String>)>,
    /// The failures of machines that name no resource pool, although the token is confined to one.
    outside_pool: Vec<Finding>,
    /// For each group of VMs that could migrate, the paths of which one should allow that.
    migratable: BTreeSet<Vec<String>>,
}

struct Need {
    role: &'static Role,
    /// The role is needed on any one of these paths.
    paths: Vec<String>,
    /// Where the mend grants it.
    grant_on: String,
}

impl<'a> Access<'a> {
    pub async fn new(client: &'a Client, version: Version) -> Result<Self> {
        let mut access = Self {
            client,
            version,
            listed: client.permissions(None).await?,
            needs: Vec::new(),
            noted: HashSet::new(),
            outside_pool: Vec::new(),
            migratable: BTreeSet::new(),
        };
        access.need_on(Scope::AllVms, &[], vec![Scope::AllVms.root().into()]);
        // A template with an entry of its own inherits nothing, and without VM.Audit it cannot be found.
        let templates = access.listed_in("/vms/").filter(|path| access.listed.grants(path, "VM.Clone"));
        for path in templates.collect::<Vec<_>>() {
            access.need_on(Scope::Templates, &[], vec![path]);
        }
        Ok(access)
    }

    /// Notes that `scope`'s roles are needed on the thing called `name` in it.
    pub fn need(&mut self, scope: Scope, features: &[Feature], name: &str) {
        self.need_on(scope, features, vec![format!("{}/{name}", scope.root())]);
    }

    pub fn need_for_vms(&mut self, features: &[Feature], pool: Option<&str>) {
        let only_pool = self.only_pool().map(str::to_owned);
        if let Some(only) = only_pool.as_deref().filter(|_| pool.is_none()) {
            let detail = format!(
                "the token can make VMs only in the resource pool {only}: set the PveCluster's resourcePool to it \
                 (PROXMOX_POOL)"
            );
            self.outside_pool.push(Finding::failed(Privileges, State::new(Reason::PermissionDenied, detail)));
        }
        self.need_on(Scope::OurVms, features, self.vm_paths(pool));
    }

    pub fn need_high_availability(&mut self) {
        self.need_on(Scope::Datacenter, &[Feature::HighAvailability], vec![Scope::Datacenter.root().into()]);
    }

    /// Notes that VMs in `pool` could migrate. Tokens from earlier releases may not do that, and work all the same.
    pub fn want_migration(&mut self, pool: Option<&str>) {
        self.migratable.insert(self.vm_paths(pool));
    }

    /// The paths whose privileges reach a VM in `pool`, the narrowest first.
    fn vm_paths(&self, pool: Option<&str>) -> Vec<String> {
        let pool = pool.or(self.only_pool()).map(|pool| format!("/pool/{pool}"));
        pool.into_iter().chain([Scope::OurVms.root().into()]).collect()
    }

    /// For a host that shows no disk storage: checks the storage that the token was granted, or else all storages.
    pub fn need_unseen_disk_storage(&mut self) {
        let (scope, root) = (Scope::DiskStorage, Scope::DiskStorage.root());
        let given = self.listed_in(root).find(|path| self.listed.grants(path, "Datastore.AllocateSpace"));
        self.need_on(scope, &[], vec![given.unwrap_or_else(|| root.into())]);
    }

    /// For seeds and images whose storage the spec does not name. Placement cannot see a storage without
    /// `Datastore.Audit`, so it may have `chosen` none, or passed over the one that `capve setup` made. It also passes
    /// over that one if the token lacks another privilege there, even for a storage that is no better.
    pub fn need_file_storage(&mut self, chosen: Option<&str>) {
        let dedicated = file_storage_path();
        let is_granted = |storage: &str| {
            let roles =
                privileges::roles(self.version.major, &[]).filter(|role| role.scope == Scope::FileStorage);
            roles.flat_map(|role| role.privileges).all(|name| self.listed.grants_on_storage(storage, name))
        };
        let is_passed_over = self.listed.paths().any(|path| path == dedicated)
            && (!self.listed.grants(&dedicated, "Datastore.Audit")
                || !(is_granted(FILE_STORAGE) || chosen.is_some_and(is_granted)));
        let paths = match chosen {
            _ if is_passed_over => vec![dedicated.clone()],
            Some(name) => vec![format!("{}/{name}", Scope::FileStorage.root())],
            None => self.anywhere_in(Scope::FileStorage),
        };
        // The role opens every volume on its storage, backups too, so it is granted only on one that is ours alone.
        self.need_granted_on(Scope::FileStorage, &[], paths, dedicated);
    }

    /// A plain bridge is in the zone `localnetwork`. The token cannot read a VNet's zone, so every zone counts.
    pub fn need_bridge(&mut self, bridge: &str, vlan: Option<&str>, is_vnet: bool) {
        let local = format!("{}/localnetwork", Scope::Bridges.root());
        let vlan = vlan.map(|vlan| format!("/{vlan}")).unwrap_or_default();
        let mut paths = vec![format!("{local}/{bridge}{vlan}")];
        if is_vnet {
            paths.extend(self.listed_in(Scope::Bridges.root()).filter(|path| !path.starts_with(&local)));
        }
        self.need_on(Scope::Bridges, &[], paths);
    }

    /// Notes what any cluster would need, from a template or an image. For a run without manifests.
    /// If the token is confined to a resource pool that `examples` do not name, they are put in it, with a warning.
    pub fn assume_usual_clusters(
        &mut self,
        inventory: &Inventory,
        examples: &mut [Cluster],
    ) -> Option<Finding> {
        let named =
            examples.iter().find_map(|cluster| Some(cluster.spec.resource_pool.as_ref()?.to_string()));
        let is_named = named.is_some();
        let pool = named.or(self.only_pool().map(str::to_owned));
        examples.iter_mut().for_each(|cluster| cluster.spec.resource_pool = pool.as_deref().map(Into::into));
        self.need_for_vms(&[], pool.as_deref());
        let mut templates = self.anywhere_in(Scope::Templates);
        templates.extend(self.listed_in("/pool/"));
        let grant_on = pool.as_ref().map_or(Scope::Templates.root().into(), |pool| format!("/pool/{pool}"));
        self.need_granted_on(Scope::Templates, &[], templates, grant_on);
        if self.version < Version::IMPORTS_SINCE {
            inventory.hosts.keys().for_each(|host| self.need(Scope::Hosts, &[], host.as_str()));
            self.need_file_storage(None);
            for scope in [Scope::DiskStorage, Scope::Bridges] {
                self.need_on(scope, &[], self.anywhere_in(scope));
            }
        }
        let message = format!(
            "the token can make VMs only in the resource pool {}, so clusters must name it",
            pool.as_ref().filter(|_| !is_named)?
        );
        Some(
            Finding::warning(Privileges, message)
                .mended_by(format!("export PROXMOX_POOL={}", privileges::quote(&pool?))),
        )
    }

    /// The resource pool that the token is confined to, if it is.
    fn only_pool(&self) -> Option<&str> {
        let roles = || privileges::roles(self.version.major, &[]).filter(|role| role.scope == Scope::OurVms);
        let has_any =
            |path: &str| roles().flat_map(|role| role.privileges).any(|name| self.listed.grants(path, name));
        let pools = self.listed.paths().filter(|path| has_any(path) && !has_any(Scope::OurVms.root()));
        pools.filter_map(|path| path.strip_prefix("/pool/")).next()
    }

    fn anywhere_in(&self, scope: Scope) -> Vec<String> {
        [scope.root().to_owned()].into_iter().chain(self.listed_in(scope.root())).collect()
    }

    fn listed_in(&self, root: &'static str) -> impl Iterator<Item = String> {
        self.listed.paths().filter(move |path| path.starts_with(root)).map(str::to_owned)
    }

    /// The mend grants the roles on the first of `paths`, or on all hosts, since the next VM may be on another.
    fn need_on(&mut self, scope: Scope, features: &[Feature], paths: Vec<String>) {
        let grant_on = if scope == Scope::Hosts { scope.root().into() } else { paths[0].clone() };
        self.need_granted_on(scope, features, paths, grant_on);
    }

    fn need_granted_on(&mut self, scope: Scope, features: &[Feature], paths: Vec<String>, grant_on: String) {
        for role in privileges::roles(self.version.major, features).filter(|role| role.scope == scope) {
            if self.noted.insert((role.name, paths.clone())) {
                self.needs.push(Need { role, paths: paths.clone(), grant_on: grant_on.clone() });
            }
        }
    }
}

fn file_storage_path() -> String {
    format!("{}/{FILE_STORAGE}", Scope::FileStorage.root())
}
