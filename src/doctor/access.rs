//! Checks the token's privileges.
//!
//! The other checks note here which roles a machine needs, and on which paths. At the end Proxmox is asked once
//! for each path what the token may do there.

use std::collections::{BTreeMap, HashSet, btree_map::Entry};

use super::{Check::Privileges, Finding, IMPORTS_SINCE};
use crate::{
    api::Reason,
    proxmox::{
        Client, Inventory, Permissions, Result, Version,
        privileges::{self, Advice, Denial, FILE_STORAGE, Feature, Role, Scope},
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
}

struct Need {
    role: &'static Role,
    /// The role is needed on any one of these paths. The mend grants it on the first.
    paths: Vec<String>,
}

impl<'a> Access<'a> {
    pub async fn new(client: &'a Client, version: Version) -> Result<Self> {
        let mut access = Self {
            client,
            version,
            listed: client.permissions(None).await?,
            needs: Vec::new(),
            noted: HashSet::new(),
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
        let paths = pool.map(|pool| format!("/pool/{pool}")).into_iter().chain([Scope::OurVms.root().into()]);
        self.need_on(Scope::OurVms, features, paths.collect());
    }

    /// For a host that shows no disk storage: checks the storage that the token was granted, or else all storages.
    pub fn need_unseen_disk_storage(&mut self) {
        let (scope, root) = (Scope::DiskStorage, Scope::DiskStorage.root());
        let given = self.listed_in(root).find(|path| self.listed.grants(path, "Datastore.AllocateSpace"));
        self.need_on(scope, &[], vec![given.unwrap_or_else(|| root.into())]);
    }

    /// For seeds and images whose storage the spec does not name. Placement cannot see a storage without
    /// `Datastore.Audit`, so it may have `chosen` none, or passed over the one that `capve setup` made.
    pub fn need_file_storage(&mut self, chosen: Option<&str>) {
        let dedicated = format!("{}/{FILE_STORAGE}", Scope::FileStorage.root());
        let is_hidden = self.listed.paths().any(|path| path == dedicated)
            && !self.listed.grants(&dedicated, "Datastore.Audit");
        match chosen {
            _ if is_hidden => self.need(Scope::FileStorage, &[], FILE_STORAGE),
            Some(name) => self.need(Scope::FileStorage, &[], name),
            None => self.need_somewhere(Scope::FileStorage, Vec::new()),
        }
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
    pub fn assume_usual_clusters(&mut self, inventory: &Inventory) -> Option<Finding> {
        let pool = self.only_pool().map(str::to_owned);
        self.need_for_vms(&[], pool.as_deref());
        self.need_somewhere(Scope::Templates, self.listed_in("/pool/").collect());
        if self.version < IMPORTS_SINCE {
            inventory.hosts.keys().for_each(|host| self.need(Scope::Hosts, &[], host.as_str()));
            for scope in [Scope::DiskStorage, Scope::FileStorage, Scope::Bridges] {
                self.need_somewhere(scope, Vec::new());
            }
        }
        let message = format!(
            "the token can make VMs only in the resource pool {}, so clusters must name it",
            pool.as_ref()?
        );
        Some(
            Finding::warning(Privileges, message)
                .mended_by(format!("export PROXMOX_POOL={}", privileges::quote(&pool?))),
        )
    }

    /// The resource pool that the token is confined to, if it is.
    pub fn only_pool(&self) -> Option<&str> {
        let roles = || privileges::roles(self.version.major, &[]).filter(|role| role.scope == Scope::OurVms);
        let has_any =
            |path: &str| roles().flat_map(|role| role.privileges).any(|name| self.listed.grants(path, name));
        let pools = self.listed.paths().filter(|path| has_any(path) && !has_any(Scope::OurVms.root()));
        pools.filter_map(|path| path.strip_prefix("/pool/")).next()
    }

    fn need_somewhere(&mut self, scope: Scope, others: Vec<String>) {
        let paths = [scope.root().to_owned()].into_iter().chain(self.listed_in(scope.root())).chain(others);
        self.need_on(scope, &[], paths.collect());
    }

    fn listed_in(&self, root: &'static str) -> impl Iterator<Item = String> {
        self.listed.paths().filter(move |path| path.starts_with(root)).map(str::to_owned)
    }

    fn need_on(&mut self, scope: Scope, features: &[Feature], paths: Vec<String>) {
        for role in privileges::roles(self.version.major, features).filter(|role| role.scope == scope) {
            if self.noted.insert((role.name, paths.clone())) {
                self.needs.push(Need { role, paths: paths.clone() });
            }
        }
    }

    /// Warns if the token may not ask for the quorum. It works all the same, as tokens from earlier releases must.
    pub async fn check_quorum(&self) -> Result<Option<Finding>> {
        let path = Scope::Datacenter.root();
        let held = self.client.permissions(Some(path)).await?;
        let mut roles = privileges::roles(self.version.major, &[Feature::Quorum]);
        let role = roles.find(|role| role.scope == Scope::Datacenter);
        Ok(role.and_then(|role| self.advice(role, path, |name| held.grants(path, name))).map(|advice| {
            Finding::warning(Privileges, format!("{}; without it, the quorum is inferred", advice.problem))
                .mended_by(advice.command)
        }))
    }

    pub async fn check(self) -> Result<Vec<Finding>> {
        let mut held = BTreeMap::new();
        for path in self.needs.iter().flat_map(|need| &need.paths) {
            if let Entry::Vacant(entry) = held.entry(path) {
                entry.insert(self.client.permissions(Some(path)).await?);
            }
        }
        let mut findings = Vec::new();
        for Need { role, paths } in &self.needs {
            let is_held = |name: &str| {
                paths.iter().any(|path| privileges::including(name).any(|name| held[path].grants(path, name)))
            };
            let advice = self.advice(role, &paths[0], is_held);
            findings
                .extend(advice.map(|advice| Finding::advised(Privileges, Reason::PermissionDenied, advice)));
        }
        if findings.is_empty() {
            findings.push(Finding::ok(Privileges, "the token has all that is needed"));
        }
        Ok(findings)
    }

    /// How to grant `role` on `path`, unless each of its privileges `is_held`.
    fn advice(&self, role: &'static Role, path: &str, is_held: impl Fn(&str) -> bool) -> Option<Advice> {
        let missing: Vec<_> = role.privileges.iter().copied().filter(|name| !is_held(name)).collect();
        let denial = Denial {
            token: self.client.token().into(),
            major: Some(self.version.major),
            path: path.into(),
            privilege: missing.join(","),
            role: Some(role),
        };
        (!missing.is_empty()).then(|| Advice::from(&denial))
    }
}
