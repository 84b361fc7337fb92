//! Every Proxmox privilege that we use. `capve setup` grants this table, `capve doctor` checks it, and a
//! `PermissionDenied` condition takes its mend from it.

use std::{collections::BTreeSet, fmt};

/// The storage that `capve setup` makes for seeds and images, and that is chosen for them where it exists.
/// Deleting a seed takes `Datastore.Allocate`, which opens every volume on its storage, backups included.
pub const FILE_STORAGE: &str = "capve";

/// The directory of [`FILE_STORAGE`]: under `mount`, which every host shares, or else on each host's own disk.
pub(crate) fn file_storage_directory(mount: Option<&str>) -> String {
    format!("{}/{FILE_STORAGE}", mount.unwrap_or("/var/lib"))
}

/// What `Sys.Console` allows on `/` alone. A host's shell takes it on `/nodes`, which an entry that is not propagated
/// does not reach.
pub(crate) const HIGH_AVAILABILITY_OPENS: &str = "Sys.Console on / lets the token change all of HA, and so start, \
    stop and migrate any VM or container, even outside its pool, and give its VMs a host's CD drive. It opens no \
    host's shell";

/// Comes between a problem and the command that mends it.
pub const BEFORE_COMMAND: &str = ". On a Proxmox host, run: ";

/// What a role is granted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every VM, ours or not.
    AllVms,
    /// The VMs that we make: `/vms`, or their resource pool.
    OurVms,
    Templates,
    Hosts,
    DiskStorage,
    FileStorage,
    Bridges,
    Mappings,
    CpuModels,
    /// The path `/` itself, and nothing below it.
    Datacenter,
}

impl Scope {
    /// The path that covers the whole scope.
    pub fn root(self) -> &'static str {
        match self {
            Self::AllVms | Self::OurVms | Self::Templates => "/vms",
            Self::Hosts => "/nodes",
            Self::DiskStorage | Self::FileStorage => "/storage",
            Self::Bridges => "/sdn/zones",
            Self::Mappings => "/mapping/pci",
            Self::CpuModels => "/mapping/cpu",
            Self::Datacenter => "/",
        }
    }

    /// What `pveum acl modify` needs besides, with a space in front.
    pub(crate) fn acl_options(self) -> &'static str {
        if self == Self::Datacenter { " --propagate 0" } else { "" }
    }
}

/// Something that only some clusters do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Images,
    LoadBalancer,
    PciDevices,
    CustomCpus,
    /// Asking Proxmox whether it has quorum. A token that may not has its hosts counted instead.
    Quorum,
    /// Draining a host by live migration.
    Migration,
    /// Proxmox has no right to HA for one VM, so this opens more: see [`HIGH_AVAILABILITY_OPENS`].
    HighAvailability,
}

#[derive(Debug, PartialEq)]
pub struct Role {
    pub name: &'static str,
    pub scope: Scope,
    /// Completes "needed to ...".
    pub purpose: &'static str,
    pub privileges: &'static [&'static str],
    /// The one major version of Proxmox that has these privileges.
    only_on: Option<u32>,
    only_for: Option<Feature>,
}

impl Role {
    const fn new(
        name: &'static str,
        scope: Scope,
        purpose: &'static str,
        privileges: &'static [&'static str],
    ) -> Self {
        Self { name, scope, purpose, privileges, only_on: None, only_for: None }
    }

    const fn only_on(self, major: u32) -> Self {
        Self { only_on: Some(major), ..self }
    }

    const fn only_for(self, feature: Feature) -> Self {
        Self { only_for: Some(feature), ..self }
    }
}

static ROLES: [Role; 16] = [
    Role::new("CapveInventory", Scope::AllVms, "find templates and count each host's VMs", &["VM.Audit"]),
    Role::new(
        "CapveMachines",
        Scope::OurVms,
        "make, configure, start and delete VMs",
        &[
            "VM.Allocate",
            "VM.Config.CDROM",
            "VM.Config.CPU",
            "VM.Config.Cloudinit",
            "VM.Config.Disk",
            "VM.Config.HWType",
            "VM.Config.Memory",
            "VM.Config.Network",
            "VM.Config.Options",
            "VM.PowerMgmt",
        ],
    ),
    Role::new("CapveGuests", Scope::OurVms, GUESTS, &["VM.Monitor"]).only_on(8),
    Role::new("CapveGuests", Scope::OurVms, GUESTS, &["VM.GuestAgent.Audit", "VM.GuestAgent.FileRead"])
        .only_on(9),
    Role::new(
        "CapveLoadBalancer",
        Scope::OurVms,
        "reload the load balancer",
        &["VM.GuestAgent.Unrestricted"],
    )
    .only_on(9)
    .only_for(Feature::LoadBalancer),
    Role::new("CapveMigration", Scope::OurVms, "migrate VMs off a host that is drained", &["VM.Migrate"])
        .only_for(Feature::Migration),
    Role::new("CapveTemplates", Scope::Templates, "clone templates", &["VM.Audit", "VM.Clone"]),
    Role::new("CapveHosts", Scope::Hosts, "see each host's memory and CPUs", &["Sys.Audit"]),
    Role::new("CapveDownloads", Scope::Hosts, "have a host download an image", &["Sys.AccessNetwork"])
        .only_for(Feature::Images),
    Role::new(
        "CapveDisks",
        Scope::DiskStorage,
        "see storages and make disks",
        &["Datastore.AllocateSpace", "Datastore.Audit"],
    ),
    Role::new(
        "CapveFiles",
        Scope::FileStorage,
        "store and delete seeds and images",
        &["Datastore.Allocate", "Datastore.AllocateTemplate", "Datastore.Audit"],
    ),
    Role::new("CapveNetwork", Scope::Bridges, "attach VMs to bridges", &["SDN.Use"]),
    Role::new("CapveDevices", Scope::Mappings, "attach mapped PCI devices", &["Mapping.Use"])
        .only_for(Feature::PciDevices),
    Role::new("CapveCpuModels", Scope::CpuModels, "use custom CPU models", &["Mapping.Use"])
        .only_on(9)
        .only_for(Feature::CustomCpus),
    Role::new("CapveQuorum", Scope::Datacenter, "ask whether a host has quorum", &["Sys.Audit"])
        .only_for(Feature::Quorum),
    Role::new("CapveHighAvailability", Scope::Datacenter, "put VMs under HA", &["Sys.Audit", "Sys.Console"])
        .only_for(Feature::HighAvailability),
];

const GUESTS: &str = "ask guests for their addresses and how bootstrap went";

/// The roles that `features` take on a major version of Proxmox. Later ones are taken to be like 9.
pub fn roles(major: u32, features: &[Feature]) -> impl Iterator<Item = &'static Role> {
    ROLES.iter().filter(move |role| {
        role.only_on.is_none_or(|only| only == major.clamp(8, 9))
            && role.only_for.is_none_or(|feature| features.contains(&feature))
    })
}

/// `privilege`, and any other that includes it.
pub fn including(privilege: &str) -> impl Iterator<Item = &str> {
    [privilege]
        .into_iter()
        .chain(privilege.starts_with("VM.GuestAgent.").then_some("VM.GuestAgent.Unrestricted"))
}

/// The role that has `privilege`, or the first of several that we use. Of two such roles, the one for `path`.
fn role_with(privilege: &str, path: &str) -> Option<&'static Role> {
    let is_for_path = |role: &Role| match role.scope {
        Scope::Datacenter => path == "/",
        scope => path.starts_with(scope.root()),
    };
    privilege.split(['|', ',']).find_map(|wanted| match wanted.trim() {
        // Unrestricted includes it.
        "VM.GuestAgent.FileWrite" => role_with("VM.GuestAgent.Unrestricted", path),
        wanted => ROLES
            .iter()
            .filter(|role| role.privileges.contains(&wanted))
            .min_by_key(|role| !is_for_path(role)),
    })
}

/// A privilege that a token lacks.
#[derive(Clone, Debug, PartialEq)]
pub struct Denial {
    pub token: String,
    /// Proxmox's major version, if it is known.
    pub major: Option<u32>,
    pub path: String,
    /// One name, or several as Proxmox joins them: alternatives with `|`, else with commas.
    pub privilege: String,
    /// What it is needed for, where more than the privilege is known.
    pub role: Option<&'static Role>,
}

impl Denial {
    fn role(&self) -> Option<&'static Role> {
        self.role.or_else(|| role_with(&self.privilege, &self.path))
    }

    pub fn problem(&self) -> String {
        let Self { token, path, privilege, .. } = self;
        let purpose = self.role().map(|role| {
            // The mend opens every VM to the token, which is wrong for one that is meant to stay in its pool.
            let is_wide = role.scope == Scope::OurVms && path.starts_with("/vms");
            let pool = match (is_wide, role.only_for) {
                (false, _) => "",
                (true, Some(Feature::Migration)) => {
                    " (if it is confined to a pool, run `capve setup` again with its --pool instead)"
                }
                (true, _) => " (if it is confined to a pool, set resourcePool instead)",
            };
            format!(", needed to {}{pool}", role.purpose)
        });
        format!("the token {token} lacks {privilege} on {path}{}", purpose.unwrap_or_default())
    }

    /// The command that grants it. An entry in Proxmox's access list hides whatever its path inherited,
    /// so this grants all that we need on the path, or mending one privilege could take away others.
    pub fn mend(&self) -> String {
        let role = self.role();
        // The next VM will have another id, and may be on another host.
        let root = ["/vms", "/nodes", "/storage"].into_iter().find(|root| self.path.starts_with(root));
        let is_one_template = self.path != "/vms" && role.is_some_and(|role| role.scope == Scope::Templates);
        let root = root.filter(|_| !is_one_template);
        let path = root.filter(|root| *root != "/storage").unwrap_or(&self.path);
        let major = role.and_then(|role| role.only_on).or(self.major.map(|major| major.clamp(8, 9)));
        let beside = ROLES.iter().filter(|other| {
            Some(other.scope.root()) == root
                && other.scope != Scope::FileStorage
                && other.only_for.is_none_or(|feature| feature == Feature::Migration)
                && other.only_on.is_none_or(|only| Some(only) == major)
        });
        let mut privileges: BTreeSet<_> =
            beside.chain(role).flat_map(|role| role.privileges).copied().collect();
        if role.is_none() {
            privileges.extend(self.privilege.split('|').next());
        }
        let name = format!("{}Mend", role.map_or("Capve", |role| role.name));
        // A token with separated privileges has only those that its user has as well.
        let user = self.token.split_once('!').map_or(&*self.token, |(user, _)| user);
        let (path, user, token) = (quote(path), quote(user), quote(&self.token));
        let define = define(&name, &Vec::from_iter(privileges));
        let options = role.map_or("", |role| role.scope.acl_options());
        format!("{define}; pveum acl modify {path} --users {user} --tokens {token}{options} --roles {name}")
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Advice::from(self).fmt(f)
    }
}

/// A problem, and the command that mends it on a Proxmox host.
#[derive(Clone, Debug, PartialEq)]
pub struct Advice {
    pub problem: String,
    pub command: String,
}

impl From<&Denial> for Advice {
    fn from(denial: &Denial) -> Self {
        Self { problem: denial.problem(), command: denial.mend() }
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{BEFORE_COMMAND}{}", self.problem, self.command)
    }
}

/// The command that defines a role, whether or not it exists.
pub fn define(role: &str, privileges: &[&str]) -> String {
    format!(
        "pveum role add {role} 2>/dev/null; pveum role modify {role} --privs {}",
        quote(&privileges.join(","))
    )
}

/// `text` as one word of a shell command.
pub fn quote(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "@/.,_-+:".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn privileges(major: u32, features: &[Feature]) -> Vec<&'static str> {
        roles(major, features).flat_map(|role| role.privileges).copied().collect()
    }

    #[test]
    fn each_version_gets_only_privileges_that_it_has() {
        let features = [Feature::LoadBalancer];
        assert!(privileges(8, &features).contains(&"VM.Monitor"));
        assert!(!privileges(8, &features).iter().any(|name| name.starts_with("VM.GuestAgent")));
        assert!(!privileges(9, &features).contains(&"VM.Monitor"));
        assert_eq!(privileges(10, &features), privileges(9, &features));
    }

    #[test]
    fn running_commands_in_guests_is_only_for_the_load_balancer() {
        assert!(!privileges(9, &[Feature::Images]).contains(&"VM.GuestAgent.Unrestricted"));
        assert!(privileges(9, &[Feature::LoadBalancer]).contains(&"VM.GuestAgent.Unrestricted"));
    }

    fn mend(token: &str, path: &str, privilege: &str) -> String {
        Denial {
            token: token.into(),
            major: None,
            path: path.into(),
            privilege: privilege.into(),
            role: None,
        }
        .mend()
    }

    #[test]
    fn a_mend_covers_every_vm_and_hides_nothing_that_was_inherited() {
        let command =
            mend("capve@pve!capi", "/vms/1234", "VM.GuestAgent.FileRead|VM.GuestAgent.Unrestricted");
        assert!(
            command.ends_with("/vms --users capve@pve --tokens 'capve@pve!capi' --roles CapveGuestsMend")
        );
        for privilege in privileges(9, &[]).into_iter().filter(|name| name.starts_with("VM.")) {
            assert!(command.contains(privilege), "{command}");
        }
        assert!(!command.contains("Unrestricted") && !command.contains("VM.Monitor"), "{command}");
    }

    #[test]
    fn a_mend_for_a_template_opens_no_other_vm() {
        let command = mend("a@pve!b", "/vms/9000", "VM.Clone");
        assert!(command.contains("--privs VM.Audit,VM.Clone; pveum acl modify /vms/9000 "), "{command}");
    }

    #[test]
    fn a_mend_for_disks_does_not_open_the_whole_storage() {
        let command = mend("a@pve!b", "/storage/tank", "Datastore.AllocateSpace");
        assert!(
            command
                .contains("--privs Datastore.AllocateSpace,Datastore.Audit; pveum acl modify /storage/tank ")
        );
    }

    #[test]
    fn text_from_outside_stays_one_word() {
        let command = mend("o'neil@pve!a", "/odd/a b", "Odd;Thing");
        assert!(command.contains("--privs 'Odd;Thing';"), "{command}");
        assert!(command.contains(r"modify '/odd/a b' --users 'o'\''neil@pve'"), "{command}");
    }

    #[test]
    fn every_mend_on_all_vms_has_migration_and_the_usual_privileges() {
        for privilege in ["VM.Migrate", "VM.PowerMgmt"] {
            let command = mend("a@pve!b", "/vms/1234", privilege);
            assert!(
                ["VM.Migrate", "VM.PowerMgmt", "VM.Clone"].iter().all(|it| command.contains(it)),
                "{command}"
            );
        }
    }

    #[test]
    fn a_mend_for_ha_reaches_nothing_below_the_root_and_one_for_the_quorum_grants_no_ha() {
        let command = mend("a@pve!b", "/", "Sys.Console");
        assert!(command.contains("--privs Sys.Audit,Sys.Console; pveum acl modify / "), "{command}");
        assert!(command.ends_with("--propagate 0 --roles CapveHighAvailabilityMend"), "{command}");
        assert!(!mend("a@pve!b", "/", "Sys.Audit").contains("Sys.Console"));
    }
}
