//! `capve setup`: the commands that make a least-privilege API token.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::proxmox::privileges::{self, FILE_STORAGE, Feature, Scope, quote};

const EXAMPLES: &str = "\
Examples:
  capve setup --pve-version 9 | ssh root@pve1 sh
  capve setup --pve-version 8 --pool k8s --template 9000 --storage tank --bridge vmbr1";

/// Print the commands that make a least-privilege API token; run them as root on one Proxmox host
#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Proxmox's major version, as `pveversion` shows it
    #[arg(long, default_value = "9", value_parser = PossibleValuesParser::new(["8", "9"]).try_map(|major| major.parse::<u32>()))]
    pve_version: u32,
    /// The user to make
    #[arg(long, default_value = "capve@pve", value_parser = user)]
    user: String,
    /// The name of that user's token
    #[arg(long, default_value = "capi", value_parser = name)]
    token_name: String,
    /// Allow changes only to VMs in this resource pool, which clusters must then name (PROXMOX_POOL)
    #[arg(long, value_parser = path)]
    pool: Option<String>,
    /// Allow cloning only these templates [default: any VM; with --pool, those in the pool]
    #[arg(long, value_name = "VMID", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(100..=999_999_999))]
    template: Vec<u32>,
    /// Allow disks only on these storages [default: any]
    #[arg(long, value_delimiter = ',', value_parser = name)]
    storage: Vec<String>,
    /// Keep seeds and images on this storage, where the token can then delete anything [default: a new one, "capve"]
    #[arg(long, value_name = "STORAGE", value_parser = name)]
    file_storage: Option<String>,
    /// Allow only these bridges; write an SDN VNet as ZONE/VNET [default: any]
    #[arg(long, value_delimiter = ',', value_parser = path)]
    bridge: Vec<String>,
    /// Leave out downloading images, for clusters that only clone templates
    #[arg(long)]
    no_images: bool,
    /// Allow the managed load balancer, which is reloaded by a command in its guest
    #[arg(long)]
    load_balancer: bool,
    /// Allow attaching these PCI resource mappings
    #[arg(long, value_name = "MAPPING", value_delimiter = ',', value_parser = name)]
    pci: Vec<String>,
    /// Allow these custom CPU models, which Proxmox VE 9.2 and later guard
    #[arg(long, value_name = "MODEL", value_delimiter = ',', value_parser = cpu_model)]
    cpu_model: Vec<String>,
}

impl Args {
    pub fn script(&self) -> String {
        let (user, token) = (quote(&self.user), &self.token_name);
        let mut lines = vec![
            format!(
                "# For Proxmox VE {}. Run as root on one host. Running it again only adds rights.",
                self.pve_version
            ),
            format!("pveum user add {user} --comment 'Cluster API' 2>/dev/null"),
        ];
        lines.extend(self.pool.iter().map(|pool| format!("pveum pool add {pool} 2>/dev/null")));
        if self.file_storage.is_none() {
            let content = if self.no_images { "iso" } else { "iso,import" };
            lines.push(
                "\n# Deleting a seed takes a privilege that opens its whole storage, so seeds get their own."
                    .into(),
            );
            lines.push(format!(
                "pvesm add dir {FILE_STORAGE} --path /var/lib/{FILE_STORAGE} --content {content}"
            ));
        }
        lines.extend(self.file_storage.iter().map(|name| {
            format!("\n# Make clusters with PROXMOX_FILE_STORAGE={name}, or another storage may be chosen.")
        }));
        lines.extend(self.grants());
        lines.push(
            "\n# \"full-tokenid\" is PROXMOX_TOKEN. \"value\" is PROXMOX_SECRET, and is shown only once."
                .into(),
        );
        lines.push(format!("pveum user token add {user} {token} --privsep 0"));
        lines.push("\n# PROXMOX_CA, unless the hosts have certificates that are trusted already:".into());
        lines.push("base64 -w0 /etc/pve/pve-root-ca.pem; echo\n".into());
        lines.join("\n")
    }

    fn grants(&self) -> Vec<String> {
        let features: Vec<_> = [
            (Feature::Images, !self.no_images),
            (Feature::LoadBalancer, self.load_balancer),
            (Feature::PciDevices, !self.pci.is_empty()),
            (Feature::CustomCpus, !self.cpu_model.is_empty()),
            (Feature::Quorum, true),
        ]
        .into_iter()
        .filter_map(|(feature, wanted)| wanted.then_some(feature))
        .collect();

        let mut lines = Vec::new();
        for role in privileges::roles(self.pve_version, &features) {
            lines.push(format!("\n# To {}.", role.purpose));
            lines.push(privileges::define(role.name, role.privileges));
            for path in self.paths(role.scope) {
                lines.push(format!(
                    "pveum acl modify {path} --users {}{} --roles {}",
                    quote(&self.user),
                    role.scope.acl_options(),
                    role.name
                ));
            }
        }
        lines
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
