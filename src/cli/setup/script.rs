//! A token's plan as commands for a Proxmox host.

use crate::{
    cli::access::{NewStorage, Plan, Wanted},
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
    lines.extend(plan.storage.iter().map(add_storage));
    lines.extend(wanted.file_storage.iter().map(|name| {
        format!("\n# Make clusters with PROXMOX_FILE_STORAGE={name}, or another storage may be chosen.")
    }));
    for role in &plan.roles {
        lines.push(format!("\n# To {}.", role.purpose));
        lines.extend(role.caution().map(|caution| format!("# {caution}.")));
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

/// The script is made without a look at Proxmox, so the host that runs it chooses the place.
fn add_storage(storage: &NewStorage) -> String {
    let (name, content, local) = (storage.name, storage.content, storage.path());
    format!(
        r#"
# Deleting a seed takes a privilege that opens its whole storage, so seeds get their own. It goes on a
# network file system that is not limited to some hosts: CephFS first, then one that takes no backups.
storages=$(cat /etc/pve/storage.cfg)
mount=$(echo "$storages" | awk -v RS= '/^(cephfs|nfs|cifs):/ && !/\n[ \t]+(nodes|disable)/ {{
  rank = ($1 != "cephfs:") "" ($0 ~ /\n[ \t]+content [^\n]*backup/) " " $2
  for (i = 3; i < NF; i++) if ($i == "path" && (!best || rank < best)) {{ best = rank; path = $(i + 1) }}
}} END {{ print path }}')
if echo "$storages" | grep -q '^[a-z]*: {name}$'; then
  echo "The storage {name} exists, and is left as it is."
elif [ -n "$mount" ] && pvesm add dir {name} --path "$mount/{name}" --content {content} --shared 1 --is_mountpoint "$mount"; then
  echo "The storage {name} is in $mount/{name}, which all hosts share, so that VMs can migrate."
else
  pvesm add dir {name} --path {local} --content {content} &&
    echo "The storage {name} is in {local} on each host, since no NFS, CIFS or CephFS storage can take it."
fi"#
    )
}
