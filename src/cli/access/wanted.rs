//! What a token is wanted for, and the least that it must be granted for that.

use super::plan::{NewStorage, Plan, RoleGrant};
use crate::proxmox::privileges::{self, FILE_STORAGE, Feature, Scope};

const USER: &str = "capve@pve";
const TOKEN_NAME: &str = "capi";

#[derive(clap::Args, Clone, Debug)]
pub(crate) struct Wanted {
    /// The user to make
    #[arg(long, default_value = USER, value_parser = user)]
    pub user: String,
    /// The name of that user's token
    #[arg(long, default_value = TOKEN_NAME, value_parser = name)]
    pub token_name: String,
    /// Allow changes only to VMs in this resource pool, which clusters must then name (PROXMOX_POOL)
    #[arg(long, value_parser = path)]
    pub pool: Option<String>,
    /// Allow cloning only these templates [default: any VM; with --pool, those in the pool]
    #[arg(long, value_name = "VMID", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(100..=999_999_999))]
    pub template: Vec<u32>,
    /// Allow disks only on these storages [default: any]
    #[arg(long, value_delimiter = ',', value_parser = name)]
    pub storage: Vec<String>,
    /// Keep seeds and images on this storage, where the token can then delete anything [default: a new one, "capve", on shared space if there is some]
    #[arg(long, value_name = "STORAGE", value_parser = name)]
    pub file_storage: Option<String>,
    /// Allow only these bridges; write an SDN VNet as ZONE/VNET [default: any]
    #[arg(long, value_delimiter = ',', value_parser = path)]
    pub bridge: Vec<String>,
    /// Leave out downloading images, for clusters that only clone templates
    #[arg(long)]
    pub no_images: bool,
    /// Allow the managed load balancer, which is reloaded by a command in its guest
    #[arg(long)]
    pub load_balancer: bool,
    /// Allow highAvailability. That takes Sys.Console on /, with which the token can start, stop and migrate any VM through HA
    #[arg(long)]
    pub high_availability: bool,
    /// Allow attaching these PCI resource mappings
    #[arg(long, value_name = "MAPPING", value_delimiter = ',', value_parser = name)]
    pub pci: Vec<String>,
    /// Allow these custom CPU models, which Proxmox VE 9.2 and later guard
    #[arg(long, value_name = "MODEL", value_delimiter = ',', value_parser = cpu_model)]
    pub cpu_model: Vec<String>,
}

impl Default for Wanted {
    /// What `capve setup` grants without flags.
    fn default() -> Self {
        Self {
            user: USER.into(),
            token_name: TOKEN_NAME.into(),
            pool: None,
            template: Vec::new(),
            storage: Vec::new(),
            file_storage: None,
            bridge: Vec::new(),
            no_images: false,
            load_balancer: false,
            high_availability: false,
            pci: Vec::new(),
            cpu_model: Vec::new(),
        }
    }
}

impl Wanted {
    /// What to make on a major version of Proxmox.
    pub fn plan(&self, major: u32) -> Plan {
        let features: Vec<_> = [
            (Feature::Images, !self.no_images),
            (Feature::LoadBalancer, self.load_balancer),
            (Feature::PciDevices, !self.pci.is_empty()),
            (Feature::CustomCpus, !self.cpu_model.is_empty()),
            (Feature::Quorum, true),
            (Feature::Migration, true),
            (Feature::HighAvailability, self.high_availability),
        ]
        .into_iter()
        .filter_map(|(feature, wanted)| wanted.then_some(feature))
        .collect();

        let grant = |role: &privileges::Role| RoleGrant {
            name: role.name,
            purpose: role.purpose,
            privileges: role.privileges,
            paths: self.paths(role.scope),
        };
        Plan {
            user: self.user.clone(),
            comment: "Cluster API",
            pool: self.pool.clone(),
            storage: self.file_storage.is_none().then_some(NewStorage {
                name: FILE_STORAGE,
                mount: None,
                exists: false,
                content: if self.no_images { "iso" } else { "iso,import" },
            }),
            roles: privileges::roles(major, &features).map(grant).collect(),
            token_name: self.token_name.clone(),
            existing_tokens: Vec::new(),
        }
    }

    /// Where a scope's roles are granted. An entry hides what its path inherited, so a role is repeated on
    /// every narrower path that another role is granted on and that it is needed on.
    fn paths(&self, scope: Scope) -> Vec<String> {
        let root = || vec![scope.root().to_owned()];
        let below = |names: Vec<String>| -> Vec<String> {
            names.iter().map(|name| format!("{}/{name}", scope.root())).collect()
        };
        let or_root = |paths: Vec<String>| if paths.is_empty() { root() } else { paths };
        let templates = || below(self.template.iter().map(u32::to_string).collect());
        let pool = || self.pool.iter().map(|pool| format!("/pool/{pool}")).collect::<Vec<_>>();
        let in_zone = |bridge: &String| match bridge.contains('/') {
            true => bridge.clone(),
            false => format!("localnetwork/{bridge}"),
        };
        match scope {
            Scope::OurVms => or_root(pool()),
            Scope::Templates if self.template.is_empty() => or_root(pool()),
            Scope::Templates => templates(),
            Scope::AllVms | Scope::Hosts | Scope::Datacenter => root(),
            Scope::DiskStorage if self.storage.is_empty() => {
                [root(), below(self.file_storage.iter().cloned().collect())].concat()
            }
            Scope::DiskStorage => below(self.storage.clone()),
            Scope::FileStorage => {
                below(vec![self.file_storage.as_deref().unwrap_or(FILE_STORAGE).to_owned()])
            }
            Scope::Bridges => or_root(below(self.bridge.iter().map(in_zone).collect())),
            Scope::Mappings => below(self.pci.clone()),
            Scope::CpuModels => below(self.cpu_model.clone()),
        }
    }
}

fn name(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    is_name
        .then(|| text.to_owned())
        .ok_or("must be a name as Proxmox shows it: letters, digits and _ . - only")
}

/// A spec names a custom model with `custom-` in front, and Proxmox's access list without.
fn cpu_model(text: &str) -> Result<String, &'static str> {
    name(text.trim().strip_prefix("custom-").unwrap_or(text))
}

fn path(text: &str) -> Result<String, &'static str> {
    Ok(text.split('/').map(name).collect::<Result<Vec<_>, _>>()?.join("/"))
}

fn user(text: &str) -> Result<String, &'static str> {
    let parts = text.split_once('@').and_then(|(user, realm)| Some((name(user).ok()?, name(realm).ok()?)));
    parts.map(|(user, realm)| format!("{user}@{realm}")).ok_or("must be a user and realm, such as capve@pve")
}
