//! All that is made for a token, as data. `capve setup` prints it as commands, and a session carries it out.

use std::collections::BTreeMap;

use crate::proxmox::{
    AclEntry,
    privileges::{HIGH_AVAILABILITY_OPENS, Scope, file_storage_directory},
};

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub user: String,
    pub comment: &'static str,
    pub pool: Option<String>,
    pub storage: Option<NewStorage>,
    pub roles: Vec<RoleGrant>,
    /// The name that is wanted. [`Self::token_id`] has the one that is free.
    pub token_name: String,
    /// The names of the tokens that the user has already.
    pub existing_tokens: Vec<String>,
}

/// A directory on every host.
#[derive(Clone, Debug)]
pub(crate) struct NewStorage {
    pub name: &'static str,
    pub content: &'static str,
    /// The network file system to put it on, where all hosts have one.
    pub mount: Option<String>,
    /// Proxmox has a storage of this name already.
    pub exists: bool,
}

impl NewStorage {
    pub fn path(&self) -> String {
        file_storage_directory(self.mount.as_deref())
    }

    fn describe(&self) -> String {
        let (name, path) = (self.name, self.path());
        let place = match &self.mount {
            _ if self.exists => return format!("no storage: {name} exists, and is left as it is"),
            Some(_) => "which all hosts share, so that VMs can migrate",
            None => "on each host, since no NFS, CIFS or CephFS storage serves them all",
        };
        format!("the storage {name} for seeds and images, in {path}, {place}")
    }
}

/// A role, and the paths on which the user gets it.
#[derive(Clone, Debug)]
pub(crate) struct RoleGrant {
    pub name: &'static str,
    /// Completes "needed to ...".
    pub purpose: &'static str,
    pub privileges: &'static [&'static str],
    pub paths: Vec<String>,
}

impl RoleGrant {
    /// What the role opens beyond its purpose, where a person must know that.
    pub fn caution(&self) -> Option<&'static str> {
        self.privileges.contains(&"Sys.Console").then_some(HIGH_AVAILABILITY_OPENS)
    }
}

impl Plan {
    /// Whether a grant on `path` reaches what is below it. One on `/` would reach everything.
    pub fn propagates(path: &str) -> bool {
        path != Scope::Datacenter.root()
    }

    /// The wanted name, or the first free one of `NAME-2`, `NAME-3` and so on.
    pub(super) fn free_token_name(&self) -> String {
        let (mut name, mut number) = (self.token_name.clone(), 1);
        while self.existing_tokens.contains(&name) {
            number += 1;
            name = format!("{}-{number}", self.token_name);
        }
        name
    }

    pub fn token_id(&self) -> String {
        format!("{}!{}", self.user, self.free_token_name())
    }

    /// A few lines that tell a person what will be made.
    pub fn describe(&self) -> Vec<String> {
        let paths: Vec<_> = self.roles_by_path(&[]).into_keys().collect();
        let roles = match &self.roles[..] {
            [role] => format!("the role {}", role.name),
            roles => format!("{} roles named Capve...", roles.len()),
        };
        let mut lines = vec![format!("the user {}, with {roles} on {}", self.user, paths.join(", "))];
        lines.extend(self.pool.iter().map(|pool| format!("the resource pool {pool}, unless it exists")));
        lines.extend(
            self.roles
                .iter()
                .filter_map(|role| Some(format!("the right to {}. {}", role.purpose, role.caution()?))),
        );
        lines.extend(self.storage.iter().map(NewStorage::describe));
        let token = format!("the API token {}", self.token_id());
        lines.push(if self.existing_tokens.contains(&self.token_name) {
            format!(
                "{token}, since {} exists and its secret cannot be read again; it keeps working",
                self.token_name
            )
        } else {
            token
        });
        lines
    }

    /// The roles to grant on each path, given Proxmox's access list. An entry hides what its path inherited, so
    /// where tokens exist that may rely on that, the inherited roles are granted with it.
    pub(super) fn roles_by_path<'a>(&'a self, acl: &'a [AclEntry]) -> BTreeMap<&'a str, Vec<&'a str>> {
        let mut by_path = BTreeMap::new();
        for role in &self.roles {
            for path in &role.paths {
                let roles = by_path.entry(path.as_str()).or_insert_with(|| self.inherited(path, acl));
                if !roles.contains(&role.name) {
                    roles.push(role.name);
                }
            }
        }
        by_path
    }

    /// The roles that the user's tokens have on `path` only through a path above it.
    fn inherited<'a>(&self, path: &str, acl: &'a [AclEntry]) -> Vec<&'a str> {
        let held = || acl.iter().filter(|entry| entry.holder == self.user);
        if self.existing_tokens.is_empty() || held().any(|entry| entry.path == path) {
            return Vec::new();
        }
        let is_above =
            |entry: &&AclEntry| path.starts_with(&format!("{}/", entry.path.trim_end_matches('/')));
        let above = || held().filter(|entry| entry.propagates).filter(is_above);
        let nearest = above().map(|entry| entry.path.len()).max();
        above().filter(|entry| Some(entry.path.len()) == nearest).map(|entry| entry.role.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Wanted, *};

    fn beside(tokens: &[&str], wanted: Wanted) -> Plan {
        Plan { existing_tokens: tokens.iter().map(|name| name.to_string()).collect(), ..wanted.plan(9) }
    }

    #[test]
    fn a_token_takes_the_first_free_name() {
        assert_eq!(beside(&["other"], Wanted::default()).token_id(), "capve@pve!capi");
        assert_eq!(beside(&["capi-2", "capi", "capi-4"], Wanted::default()).token_id(), "capve@pve!capi-3");
    }

    #[test]
    fn a_new_entry_keeps_what_existing_tokens_inherited_there() {
        let entry = |holder: &str, path: &str, role: &str| AclEntry {
            path: path.into(),
            holder: holder.into(),
            role: role.into(),
            propagates: true,
        };
        let acl = [
            entry("capve@pve", "/", "Hidden"),
            entry("capve@pve", "/storage", "Nearest"),
            entry("capve@pve", "/storage/loc", "Beside"),
            entry("other@pve", "/storage/local", "Foreign"),
        ];
        let wanted =
            Wanted { storage: vec!["tank".into()], file_storage: Some("local".into()), ..Wanted::default() };
        let roles = |tokens| beside(tokens, wanted.clone()).roles_by_path(&acl)["/storage/local"].join(",");
        assert_eq!(roles(&["capi"]), "Nearest,CapveFiles");
        assert_eq!(roles(&[]), "CapveFiles");
    }
}
