//! Asks Proxmox what the token may do where it is needed, and turns what it lacks into one finding for each cause.

use std::collections::{BTreeMap, BTreeSet};

use super::{Access, Need, file_storage_path, mend};
use crate::{
    api::{Reason, State},
    doctor::{Check::Privileges, Finding},
    proxmox::{
        Inventory, Permissions, Result,
        privileges::{self, Denial, Feature, HIGH_AVAILABILITY_OPENS, Role, Scope},
    },
};

/// A token that lacks more roles than this was not made for capve, and is better replaced than mended.
const MAX_MENDED_ROLES: usize = 3;

const FEATURES: [Feature; 5] =
    [Feature::Migration, Feature::Images, Feature::LoadBalancer, Feature::PciDevices, Feature::CustomCpus];

pub struct Shortfall {
    pub findings: Vec<Finding>,
    /// The privileges that the token lacks anywhere.
    pub lacking: BTreeSet<&'static str>,
}

/// The roles of one scope that are incomplete on one path.
struct Gap<'a> {
    path: &'a str,
    roles: Vec<&'static Role>,
    privileges: BTreeSet<&'static str>,
}

/// The token's privileges on each path that was asked for.
struct Held(BTreeMap<String, Permissions>);

impl Held {
    fn grants(&self, path: &str, privilege: &str) -> bool {
        self.0
            .get(path)
            .is_some_and(|held| privileges::including(privilege).any(|name| held.grants(path, name)))
    }
}

impl Access<'_> {
    /// `host` is where root can log in to Proxmox.
    pub async fn check(self, inventory: &Inventory, host: &str) -> Result<Shortfall> {
        let mut held = Held(BTreeMap::new());
        let grants = self.needs.iter().flat_map(|need| [&*need.grant_on, parent(&need.grant_on)]);
        let paths = self.needs.iter().flat_map(|need| &need.paths).map(String::as_str);
        for path in BTreeSet::from_iter(paths.chain(grants).chain([Scope::Datacenter.root()])) {
            held.0.insert(path.into(), self.client.permissions(Some(path)).await?);
        }
        let gaps = self.gaps(&held);
        let lacking: BTreeSet<_> = gaps.iter().flat_map(|gap| &gap.privileges).copied().collect();
        let roles: BTreeSet<_> = gaps.iter().flat_map(|gap| &gap.roles).map(|role| role.name).collect();
        if roles.len() > MAX_MENDED_ROLES {
            return Ok(Shortfall { findings: vec![self.replacement(lacking.len(), host)], lacking });
        }
        let mount = match gaps.iter().any(|gap| gap.roles[0].scope == Scope::FileStorage) {
            true => self.client.shared_mount(inventory).await?,
            false => None,
        };
        let mut findings: Vec<_> =
            gaps.iter().map(|gap| self.denial(gap, &held, inventory, mount.as_deref())).collect();
        if findings.is_empty() && self.outside_pool.is_empty() {
            findings.push(Finding::ok(Privileges, "the token has all that is needed"));
        }
        // The role for HA includes that for the quorum.
        let is_root_mended = gaps.iter().any(|gap| gap.path == Scope::Datacenter.root());
        findings.extend(self.quorum(&held).filter(|_| inventory.hosts.len() > 1 && !is_root_mended));
        findings.extend(self.migratable.iter().filter_map(|paths| self.migration(paths, &held)));
        findings.extend(self.outside_pool);
        Ok(Shortfall { findings, lacking })
    }

    fn gaps(&self, held: &Held) -> Vec<Gap<'_>> {
        let mut gaps = Vec::<Gap>::new();
        for Need { role, paths, grant_on } in &self.needs {
            let is_missing = |name: &&str| !paths.iter().any(|path| held.grants(path, name));
            let privileges: BTreeSet<_> = role.privileges.iter().copied().filter(is_missing).collect();
            if privileges.is_empty() {
                continue;
            }
            let is_same_cause = |gap: &&mut Gap| {
                gap.path == grant_on && (gap.roles[0].scope == role.scope || gap.privileges == privileges)
            };
            match gaps.iter_mut().find(is_same_cause) {
                Some(gap) => {
                    gap.privileges.extend(privileges);
                    if !gap.roles.contains(role) {
                        gap.roles.push(role);
                    }
                }
                None => gaps.push(Gap { path: grant_on, roles: vec![role], privileges }),
            }
        }
        gaps
    }

    /// `mount` is the shared space for a new storage of seeds.
    fn denial(&self, gap: &Gap, held: &Held, inventory: &Inventory, mount: Option<&str>) -> Finding {
        let Gap { path, roles, privileges } = gap;
        let denial = self.denial_of(roles[0], path, &Vec::from_iter(privileges.iter().copied()).join(","));
        let command = if roles[0].scope == Scope::Templates && path.starts_with("/vms/") {
            // A template needs nothing that its path inherits, and the controller's condition gives this command.
            denial.mend()
        } else {
            let all = self.with_inherited(roles, path, held);
            let is_known = self.listed.paths().any(|listed| listed == *path);
            let prepare = (*path == file_storage_path() && roles[0].scope == Scope::FileStorage)
                .then(|| mend::prepare_file_storage(inventory, self.version, is_known, mount));
            Vec::from_iter(prepare.flatten().into_iter().chain([mend::grant(&denial.token, path, &all)]))
                .join("; ")
        };
        let mut problem = denial.problem();
        problem.extend(privileges.contains("Sys.Console").then(|| format!(". {HIGH_AVAILABILITY_OPENS}")));
        Finding::failed(Privileges, State::new(Reason::PermissionDenied, problem)).mended_by(command)
    }

    /// `roles`, and those that `path` has only by inheritance, which an entry in Proxmox's access list would hide.
    fn with_inherited(&self, roles: &[&'static Role], path: &str, held: &Held) -> Vec<&'static Role> {
        let is_inherited = |role: &&'static Role| {
            let is_held = |name: &&str| held.grants(path, name) && held.grants(parent(path), name);
            path.starts_with(role.scope.root())
                && role.scope != Scope::Datacenter
                && role.privileges.iter().all(is_held)
        };
        let inherited = privileges::roles(self.version.major, &FEATURES).filter(is_inherited);
        roles.iter().copied().chain(inherited.filter(|role| !roles.contains(role))).collect()
    }

    /// Warns if the token may migrate VMs on none of `paths`.
    fn migration(&self, paths: &[String], held: &Held) -> Option<Finding> {
        const MIGRATE: &str = "VM.Migrate";
        let path = paths.first().filter(|_| !paths.iter().any(|path| held.grants(path, MIGRATE)))?;
        let mut roles = privileges::roles(self.version.major, &[Feature::Migration]);
        let role = roles.find(|role| role.privileges.contains(&MIGRATE))?;
        let denial = self.denial_of(role, path, MIGRATE);
        let command = mend::grant(&denial.token, path, &self.with_inherited(&[role], path, held));
        Some(Finding::warning(Privileges, denial.problem()).mended_by(command))
    }

    fn replacement(&self, lacking: usize, host: &str) -> Finding {
        let token = self.client.token();
        let problem = match self.listed.paths().next() {
            None => {
                "has no privileges, as a token with privilege separation has until it is given its own".into()
            }
            Some(_) => format!("lacks {lacking} of the privileges that are needed"),
        };
        let detail = format!(
            "the token {token} {problem}. Make one with `capve setup`, and set PROXMOX_TOKEN and PROXMOX_SECRET to it"
        );
        let needs: Vec<_> = self.needs.iter().map(|need| (need.role, need.grant_on.as_str())).collect();
        Finding::failed(Privileges, State::new(Reason::PermissionDenied, detail)).mended_by(mend::set_up(
            token,
            self.version,
            host,
            &needs,
        ))
    }

    /// Warns if the token may not ask for the quorum. It works all the same, as tokens from earlier releases must.
    fn quorum(&self, held: &Held) -> Option<Finding> {
        let path = Scope::Datacenter.root();
        let mut roles = privileges::roles(self.version.major, &[Feature::Quorum]);
        let role = roles.find(|role| role.scope == Scope::Datacenter)?;
        let denial =
            self.denial_of(role, path, role.privileges.iter().find(|name| !held.grants(path, name))?);
        let message = format!("{}; without it, the quorum is inferred", denial.problem());
        Some(Finding::warning(Privileges, message).mended_by(mend::grant(&denial.token, path, &[role])))
    }

    fn denial_of(&self, role: &'static Role, path: &str, privilege: &str) -> Denial {
        Denial {
            token: self.client.token().into(),
            major: Some(self.version.major),
            path: path.into(),
            privilege: privilege.into(),
            role: Some(role),
        }
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map(|(parent, _)| parent).filter(|parent| !parent.is_empty()).unwrap_or("/")
}
