//! A token's plan as commands for a Proxmox host.

use crate::{
    cli::access::{Plan, Wanted},
    proxmox::privileges::{self, quote},
};

pub(super) fn script(wanted: &Wanted, major: u32) -> String {
    let plan = wanted.plan(major);
    let user = quote(&plan.user);
    let mut lines = vec![
        format!("# For Proxmox VE {major}. Run as root on one host. Running it again only adds rights."),
        format!("pveum user add {user} --comment {} 2>/dev/null", quote(plan.comment)),
    ];
    lines.extend(plan.pool.iter().map(|pool| format!("pveum pool add {pool} 2>/dev/null")));
    if let Some(storage) = &plan.storage {
        lines.push(
            "\n# Deleting a seed takes a privilege that opens its whole storage, so seeds get their own."
                .into(),
        );
        lines.push(format!(
            "pvesm add dir {} --path {} --content {}",
            storage.name, storage.path, storage.content
        ));
    }
    lines.extend(wanted.file_storage.iter().map(|name| {
        format!("\n# Make clusters with PROXMOX_FILE_STORAGE={name}, or another storage may be chosen.")
    }));
    for role in &plan.roles {
        lines.push(format!("\n# To {}.", role.purpose));
        lines.push(privileges::define(role.name, role.privileges));
        lines.extend(role.paths.iter().map(|path| {
            let options = if Plan::propagates(path) { "" } else { " --propagate 0" };
            format!("pveum acl modify {path} --users {user}{options} --roles {}", role.name)
        }));
    }
    lines.push(
        "\n# \"full-tokenid\" is PROXMOX_TOKEN. \"value\" is PROXMOX_SECRET, and is shown only once.".into(),
    );
    lines.push(format!("pveum user token add {user} {} --privsep 0", plan.token_name));
    lines.push("\n# PROXMOX_CA, unless the hosts have certificates that are trusted already:".into());
    lines.push("base64 -w0 /etc/pve/pve-root-ca.pem; echo\n".into());
    lines.join("\n")
}
