//! Tokens and privileges.

use std::collections::{BTreeMap, BTreeSet};

use super::{Property, State, cpu_type, family, is_drive, storage_of};
use crate::error::{ApiError, ApiResult, fail};
use crate::{Error, Token, Version};

const PRIVILEGES: &str = "Datastore.Allocate Datastore.AllocateSpace Datastore.AllocateTemplate Datastore.Audit \
    Group.Allocate Mapping.Audit Mapping.Modify Mapping.Use Permissions.Modify Pool.Allocate Pool.Audit \
    Realm.Allocate Realm.AllocateUser SDN.Allocate SDN.Audit SDN.Use Sys.AccessNetwork Sys.Audit Sys.Console \
    Sys.Incoming Sys.Modify Sys.PowerMgmt Sys.Syslog User.Modify VM.Allocate VM.Audit VM.Backup VM.Clone \
    VM.Config.CDROM VM.Config.CPU VM.Config.Cloudinit VM.Config.Disk VM.Config.HWType VM.Config.Memory \
    VM.Config.Network VM.Config.Options VM.Console VM.Migrate VM.PowerMgmt VM.Snapshot VM.Snapshot.Rollback";
const ONLY_IN_8: &str = "VM.Monitor";
const ONLY_IN_9: &str = "VM.GuestAgent.Audit VM.GuestAgent.FileRead VM.GuestAgent.FileSystemMgmt \
    VM.GuestAgent.FileWrite VM.GuestAgent.Unrestricted VM.Replicate";

pub(crate) fn privileges(version: Version) -> impl Iterator<Item = &'static str> {
    PRIVILEGES.split(' ').chain(if version.major() == 8 { ONLY_IN_8 } else { ONLY_IN_9 }.split(' '))
}

impl State {
    pub fn check_privilege_exists(&self, privilege: &str) -> Result<(), Error> {
        if privileges(self.version).any(|known| known == privilege) {
            return Ok(());
        }
        Err(Error::Invalid(format!("invalid privilege '{privilege}' on Proxmox VE {}", self.version.major())))
    }

    pub fn add_token(&mut self, mut token: Token) -> Result<(), Error> {
        let user = token.id.split_once('!').map(|(user, _)| user);
        let Some(user) = user.filter(|user| user.contains('@') && !token.id.contains([':', '='])) else {
            return Err(Error::Invalid(format!(
                "token id '{}' is not of the form user@realm!name",
                token.id
            )));
        };
        self.accounts.users.entry(user.into()).or_default();
        for (path, held) in &mut token.acl {
            if !path.starts_with('/') {
                return Err(Error::Invalid(format!("ACL path '{path}' does not start with '/'")));
            }
            if held.remove("*") {
                held.extend(privileges(self.version).map(Into::into));
            } else {
                held.iter().try_for_each(|privilege| self.check_privilege_exists(privilege))?;
            }
        }
        self.tokens.insert(token.id.clone(), token);
        Ok(())
    }

    pub fn acl_path_of_bridge(&self, bridge: &str) -> String {
        format!("/sdn/zones/{}/{bridge}", self.vnets.get(bridge).map_or("localnetwork", |vnet| &vnet.zone))
    }

    /// `id` is a token's or a user's.
    pub fn caller(&self, id: &str) -> Caller<'_> {
        Caller {
            state: self,
            token: self.tokens.get(id).or_else(|| Some(&self.accounts.users.get(id)?.rights)),
        }
    }
}

impl Token {
    /// The deepest entry on the way to `path` that applies there.
    pub(super) fn entry_for(&self, path: &str) -> Option<&BTreeSet<String>> {
        let parents = path.rmatch_indices('/').map(|(at, _)| &path[..at.max(1)]);
        let propagating = parents.filter(|parent| !self.not_propagated.contains(*parent));
        std::iter::once(path).chain(propagating).find_map(|path| self.acl.get(path))
    }
}

/// A token's or a user's view of the cluster.
pub(crate) struct Caller<'a> {
    state: &'a State,
    token: Option<&'a Token>,
}

impl<'a> Caller<'a> {
    pub fn acl_paths(&self) -> impl Iterator<Item = &'a String> {
        self.token.into_iter().flat_map(|token| token.acl.keys())
    }

    fn inherited(&self, path: &str) -> Option<&'a BTreeSet<String>> {
        self.token?.entry_for(path)
    }

    fn through_pools(&self, path: &str) -> Vec<&'a BTreeSet<String>> {
        let pools: Vec<&String> = match path.rsplit_once('/') {
            Some(("/vms", vmid)) => Vec::from_iter(
                vmid.parse().ok().and_then(|vmid: u32| self.state.vms.get(&vmid)?.pool.as_ref()),
            ),
            Some(("/storage", name)) => (self.state.pools.values())
                .filter(|pool| pool.storages.iter().any(|storage| storage == name))
                .map(|pool| &pool.name)
                .collect(),
            _ => Vec::new(),
        };
        pools.into_iter().filter_map(|pool| self.inherited(&format!("/pool/{pool}"))).collect()
    }

    /// Each with its propagate flag, which is 0 for what comes through a pool.
    pub fn privileges_on(&self, path: &str) -> BTreeMap<&'a String, u8> {
        let pooled = self.through_pools(path).into_iter().flatten().map(|privilege| (privilege, 0));
        let flag = u8::from(self.token.is_some_and(|token| !token.not_propagated.contains(path)));
        pooled.chain(self.inherited(path).into_iter().flatten().map(|privilege| (privilege, flag))).collect()
    }

    pub fn has(&self, path: &str, any_of: &[&str]) -> bool {
        let grants = |held: &BTreeSet<String>| any_of.iter().any(|privilege| held.contains(*privilege));
        self.inherited(path).is_some_and(grants) || self.through_pools(path).into_iter().any(grants)
    }

    pub fn need(&self, path: &str, any_of: &[&str]) -> ApiResult<()> {
        if self.has(path, any_of) {
            return Ok(());
        }
        Err(ApiError::denied(&format!("{path}, {}", any_of.join("|"))))
    }

    /// `pool` is the one that a new VM is to join.
    pub fn need_on_vm(&self, vmid: u32, pool: Option<&str>, any_of: &[&str]) -> ApiResult<()> {
        if pool.is_some_and(|pool| self.has(&format!("/pool/{pool}"), any_of)) {
            return Ok(());
        }
        self.need(&format!("/vms/{vmid}"), any_of)
    }

    pub fn need_space(&self, storage: &str) -> ApiResult<()> {
        self.need(&format!("/storage/{storage}"), &["Datastore.AllocateSpace"])
    }

    pub fn need_bridge(&self, nic: &Property) -> ApiResult<()> {
        let Some(bridge) = nic.get("bridge") else { return Ok(()) };
        let vlan = nic.get("tag").map(|tag| format!("/{tag}")).unwrap_or_default();
        self.need(&format!("{}{vlan}", self.state.acl_path_of_bridge(bridge)), &["SDN.Use"])
    }

    /// A custom CPU model takes a privilege, unless the VM has it already.
    pub fn need_cpu(&self, new: Option<&str>, old: Option<&str>) -> ApiResult<()> {
        let new = new.and_then(cpu_type).filter(|new| Some(new) != old.and_then(cpu_type).as_ref());
        match new.as_deref().and_then(|name| name.strip_prefix("custom-")) {
            Some(model) if self.state.version == Version::V9 => {
                self.need(&format!("/mapping/cpu/{model}"), &["Mapping.Use"])
            }
            Some(_) => self.need("/nodes", &["Sys.Audit"]),
            None => Ok(()),
        }
    }

    /// A host's device can be used through a mapping; without one it is root's alone.
    pub fn need_device(&self, key: &str, value: &str) -> ApiResult<()> {
        let device = Property::parse(value);
        match (family(key), device.get("mapping")) {
            ("hostpci", Some(id)) => self.need(&format!("/mapping/pci/{id}"), &["Mapping.Use"]),
            ("usb", Some(id)) => self.need(&format!("/mapping/usb/{id}"), &["Mapping.Use"]),
            ("hostpci", None) => fail!("only root can set '{key}' config for non-mapped devices"),
            ("usb", None) if !value.contains("spice") => {
                fail!("only root can set '{key}' config for real devices")
            }
            ("serial", _) if value != "socket" => fail!("only root can set '{key}' config for real devices"),
            _ => Ok(()),
        }
    }

    pub fn need_volume(&self, host: &str, volid: &str) -> ApiResult<()> {
        let path = format!("/storage/{}", storage_of(volid));
        match self.state.volume(host, volid).ok().and_then(|volume| volume.owner) {
            _ if !volid.contains(':') => fail!("Only root can pass arbitrary filesystem paths."),
            _ if self.has(&path, &["Datastore.Allocate"]) => Ok(()),
            Some(owner) => self.need_on_vm(owner, None, &["VM.Config.Disk"]),
            None => self.need(&path, &["Datastore.AllocateSpace", "Datastore.Audit"]),
        }
    }

    /// To set `key` to `value`, or to remove or replace that value.
    pub fn need_for_option(&self, vmid: u32, pool: Option<&str>, key: &str, value: &str) -> ApiResult<()> {
        let need = |any_of: &[&str]| self.need_on_vm(vmid, pool, any_of);
        match family(key) {
            _ if is_drive(key) => match Property::drive(value) {
                drive if drive.is_cloud_init() => {
                    need(&["VM.Config.CDROM"]).and(need(&["VM.Config.Cloudinit"]))
                }
                drive if drive.is_cdrom() => need(&["VM.Config.CDROM"]),
                _ => need(&["VM.Config.Disk"]),
            },
            "unused" | "boot" | "bootdisk" | "vmstatestorage" => need(&["VM.Config.Disk"]),
            "cores" | "sockets" | "cpu" | "vcpus" | "numa" | "smp" | "cpulimit" | "cpuunits" => {
                need(&["VM.Config.CPU"])
            }
            "memory" | "balloon" | "shares" | "allow-ksm" => need(&["VM.Config.Memory"]),
            "name" | "description" | "tags" | "agent" | "onboot" | "autostart" | "protection" | "bios"
            | "ostype" | "keyboard" | "localtime" | "reboot" | "startdate" | "tdf" | "template"
            | "migrate_downtime" | "migrate_speed" => need(&["VM.Config.Options"]),
            "startup" => need(&["VM.Config.Options"]).and(self.need("/", &["Sys.Modify"])),
            "smbios" | "machine" | "scsihw" | "vga" | "hotplug" | "rng" | "acpi" | "kvm" | "tablet"
            | "watchdog" | "audio" => need(&["VM.Config.HWType"]),
            "hostpci" | "usb" | "serial" => self.need_device(key, value).and(need(&["VM.Config.HWType"])),
            "net" => need(&["VM.Config.Network"]).and(self.need_bridge(&Property::nic(value))),
            "ipconfig" | "ciuser" | "cipassword" | "citype" | "cicustom" | "ciupgrade" | "sshkeys"
            | "nameserver" | "searchdomain" => need(&["VM.Config.Cloudinit", "VM.Config.Network"]),
            _ => fail!("only root can set '{key}' config"),
        }
    }
}
