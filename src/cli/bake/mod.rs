//! `capve bake`: a VM template with Kubernetes installed, from a stock image.

pub(super) mod follow;
mod manage;

use std::{net::Ipv4Addr, path::PathBuf, process::ExitCode, time::Duration};

use ipnet::Ipv4Net;

use super::{
    Output, access,
    ask::{Ask, Stop, say},
    downloads::DownloadFlags,
    management::Management,
    survey::Survey,
    values::{self, Unquoted, Version, trimmed},
};
use crate::{
    api::units::Span,
    bake::Baker,
    blueprint::{Blueprint, Source},
    proxmox::{Client, Credentials},
    vm::spec::network::StaticAddress,
};

/// Make a VM template with Kubernetes installed, so that machines skip the installation
#[derive(clap::Args)]
#[command(after_help = "\
Proxmox is reached with PROXMOX_URL, PROXMOX_TOKEN and PROXMOX_SECRET, or else with a password.
The template's name is printed. `capve up --bake` does all this by itself.

Examples:
  capve bake --kubernetes-version v1.34.3    bake, unless that has been done
  capve bake --list                          show the templates, and what uses them
  capve bake --prune                         remove those that nothing uses

Exit status: 0 done, 1 the bake has failed, 2 could not run, 130 you stopped it.")]
pub struct Args {
    /// List the baked templates
    #[arg(long, conflicts_with_all = ["prune", "what"])]
    list: bool,
    /// How to print the list
    #[arg(short, long, value_enum, ignore_case = true, default_value = "text", requires = "list")]
    output: Output,
    /// Remove the baked templates that no VM was made from and no object names
    #[arg(long, conflicts_with = "what")]
    prune: bool,
    /// The management cluster whose objects --list and --prune look at [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Look at no management cluster: only VMs count as users
    #[arg(long, conflicts_with = "kubeconfig")]
    vms_only: bool,
    /// Ask nothing
    #[arg(short, long)]
    yes: bool,
    /// How long the image's download may take, and then the installation
    #[arg(long, value_name = "TIME", default_value = follow::TIMEOUT, value_parser = |text: &str| Span(text.into()).duration())]
    timeout: Duration,
    #[command(flatten)]
    login: access::Args,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    downloads: DownloadFlags,
}

#[derive(clap::Args)]
#[group(id = "what")]
struct Flags {
    /// Such as v1.34.3 [default: that of `capve up`]
    #[arg(long, help_heading = "Template", value_name = "VERSION")]
    kubernetes_version: Option<Version>,
    /// An Ubuntu or Debian cloud image [default: Ubuntu's]
    #[arg(long, help_heading = "Template", value_name = "URL", value_parser = Unquoted(values::url))]
    image_url: Option<String>,
    /// That image's checksum, as sha256:HEX
    #[arg(long, help_heading = "Template", value_name = "SUM", value_parser = trimmed::<String>, requires = "image_url")]
    image_checksum: Option<String>,
    /// The storage for the template's disk [default: the one that `capve up` proposes]
    #[arg(long, help_heading = "Template", value_name = "NAME", value_parser = trimmed::<String>)]
    storage: Option<String>,
    /// The storage for the image and the seed [default: "capve", if there is one]
    #[arg(long, help_heading = "Template", value_name = "NAME", value_parser = trimmed::<String>)]
    file_storage: Option<String>,
    /// A resource pool for the template
    #[arg(long, help_heading = "Template", value_name = "NAME", value_parser = trimmed::<String>)]
    pool: Option<String>,
    /// The hosts that are to have it [default: all]
    #[arg(long, help_heading = "Template", value_name = "HOST,...", value_delimiter = ',', value_parser = trimmed::<String>)]
    allowed_hosts: Vec<String>,

    /// The bridge or VNet [default: the one with the hosts' gateway]
    #[arg(long, help_heading = "Network while baking", value_name = "NAME", value_parser = trimmed::<String>)]
    bridge: Option<String>,
    /// A VLAN tag on that bridge
    #[arg(long, help_heading = "Network while baking", value_name = "TAG", value_parser = values::vlan)]
    vlan: Option<u32>,
    /// A free address, such as 192.0.2.9/24 [default: DHCP]
    #[arg(long, help_heading = "Network while baking", value_name = "ADDRESS/PREFIX", value_parser = values::address_in_subnet, requires = "gateway")]
    address: Option<Ipv4Net>,
    /// The gateway, for --address
    #[arg(long, help_heading = "Network while baking", value_name = "ADDRESS", value_parser = values::address, requires = "address")]
    gateway: Option<Ipv4Addr>,
    /// DNS servers [default: those from DHCP, or else the gateway]
    #[arg(long, help_heading = "Network while baking", value_name = "ADDRESS,...", value_delimiter = ',', value_parser = values::address)]
    dns: Vec<Ipv4Addr>,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let ask = Ask::new(self.yes);
        let outcome = async {
            let credentials = match self.login.token_from_variables()? {
                Some(credentials) => credentials,
                None => self.login.log_in(ask).await?.credentials().clone(),
            };
            let management = Management::if_any(self.kubeconfig.clone()).filter(|_| !self.vms_only);
            match (self.list, self.prune) {
                (true, _) => manage::list(credentials, management.as_ref(), self.output).await,
                (_, true) => manage::prune(credentials, management.as_ref(), ask).await,
                _ => self.bake(credentials).await,
            }
        };
        Box::pin(outcome).await.unwrap_or_else(Stop::report)
    }

    async fn bake(&self, credentials: Credentials) -> Result<ExitCode, Stop> {
        let address = self.flags.address.zip(self.flags.gateway);
        let address =
            address.map(|(address, gateway)| follow::builder_address(address.into(), gateway.into()));
        let address: Option<StaticAddress> = address.transpose().map_err(|why| format!("--address {why}"))?;
        let mut cluster = self.cluster();
        let survey =
            Survey::read(&Client::connect(credentials.clone())?, &cluster.proxmox.hosts, Vec::new()).await?;
        if !survey.is_empty() {
            survey.choose_bridge_and_storage(&mut cluster, Ask::new(true))?;
        }
        let baker = Baker::new(credentials)?;
        let plan = baker.plan(&cluster).await.map_err(|state| state.detail)?;
        if !follow::bake(&baker, &cluster, &plan, address, self.timeout).await? {
            return Ok(ExitCode::FAILURE);
        }
        let (name, version) = (&plan.name, &cluster.kubernetes_version);
        say(format_args!("To use it: capve up NAME --template {name} --kubernetes-version {version}"));
        Ok(super::print(&format!("{name}\n")))
    }

    /// A cluster that would use the template.
    fn cluster(&self) -> Blueprint {
        let (flags, mut cluster) = (&self.flags, Blueprint::default());
        if let Some(version) = flags.kubernetes_version {
            cluster.kubernetes_version = version.to_string();
        }
        if let Some(url) = flags.image_url.clone() {
            cluster.source = Source::Image { url, checksum: flags.image_checksum.clone() };
        }
        let Blueprint { proxmox, network, .. } = &mut cluster;
        (proxmox.storage, proxmox.file_storage) = (flags.storage.clone(), flags.file_storage.clone());
        (proxmox.resource_pool, proxmox.hosts) = (flags.pool.clone(), flags.allowed_hosts.clone());
        (network.bridge, network.vlan) = (flags.bridge.clone(), flags.vlan);
        let servers = if flags.dns.is_empty() { flags.gateway.as_slice() } else { &flags.dns };
        network.dns_servers = servers.iter().copied().map(Into::into).collect();
        Blueprint { downloads: self.downloads.over(Default::default()), ..cluster }
    }
}
