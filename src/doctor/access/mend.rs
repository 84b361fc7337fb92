//! The commands that give a token what it lacks, and no more. No I/O.

use std::collections::BTreeSet;

use crate::proxmox::{
    Inventory, Version,
    privileges::{FILE_STORAGE, Role, Scope, define, file_storage_directory, quote},
};

/// The token that `capve setup` makes unless it is told otherwise.
const USUAL_TOKEN: &str = "capve@pve!capi";

/// Grants `roles` on `path`, as `capve setup` defines them.
pub fn grant(token: &str, path: &str, roles: &[&Role]) -> String {
    // A token with separated privileges has only those that its user has as well.
    let user = token.split_once('!').map_or(token, |(user, _)| user);
    let (path, user, token) = (quote(path), quote(user), quote(token));
    let grant = |role: &&Role| {
        let (name, options) = (role.name, role.scope.acl_options());
        let define = define(name, role.privileges);
        format!("{define}; pveum acl modify {path} --users {user} --tokens {token}{options} --roles {name}")
    };
    Vec::from_iter(roles.iter().map(grant)).join("; ")
}

/// What must come before a grant on the storage for seeds and images, so that placement will choose that storage.
/// `is_known` says that it exists although the token may not see it. A new one goes under `mount`, if there is one.
pub fn prepare_file_storage(
    inventory: &Inventory,
    version: Version,
    is_known: bool,
    mount: Option<&str>,
) -> Option<String> {
    let wanted: &[&str] = if version < Version::IMPORTS_SINCE { &["iso"] } else { &["iso", "import"] };
    match inventory.storages.iter().find(|storage| storage.name == FILE_STORAGE) {
        Some(storage) if wanted.iter().all(|content| storage.takes(content)) => None,
        Some(storage) => {
            let all: BTreeSet<_> =
                storage.content.iter().map(String::as_str).chain(wanted.iter().copied()).collect();
            Some(format!("pvesm set {FILE_STORAGE} --content {}", Vec::from_iter(all).join(",")))
        }
        None if is_known => None,
        None => {
            let (path, content) = (quote(&file_storage_directory(mount)), wanted.join(","));
            let shared = mount
                .map(|mount| format!(" --shared 1 --is_mountpoint {}", quote(mount)))
                .unwrap_or_default();
            Some(format!("pvesm add dir {FILE_STORAGE} --path {path} --content {content}{shared}"))
        }
    }
}

/// Makes a new token that has each of the `needs`, a role and the path that it is for. The old token is left alone:
/// its user may be an administrator, whose rights it must not be given.
pub fn set_up(token: &str, version: Version, host: &str, needs: &[(&Role, &str)]) -> String {
    let mut flags = BTreeSet::new();
    let mut file_storages = BTreeSet::new();
    for (role, path) in needs {
        let name = path.rsplit('/').next().unwrap_or_default();
        match role.scope {
            Scope::OurVms if role.privileges.contains(&"VM.GuestAgent.Unrestricted") => {
                flags.insert(" --load-balancer".to_owned())
            }
            Scope::Datacenter if role.privileges.contains(&"Sys.Console") => {
                flags.insert(" --high-availability".to_owned())
            }
            Scope::Mappings => flags.insert(format!(" --pci {}", quote(name))),
            Scope::CpuModels => flags.insert(format!(" --cpu-model {}", quote(name))),
            Scope::FileStorage if name != FILE_STORAGE => file_storages.insert(name),
            _ => false,
        };
    }
    flags.extend(file_storages.first().map(|name| format!(" --file-storage {}", quote(name))));
    flags.extend((version < Version::IMPORTS_SINCE).then(|| " --no-images".to_owned()));
    flags.extend((token == USUAL_TOKEN).then(|| " --token-name capi2".to_owned()));
    let (major, flags) = (version.major.clamp(8, 9), String::from_iter(flags));
    format!("capve setup --pve-version {major}{flags} | ssh {} sh", quote(&format!("root@{host}")))
}
