//! The flags that describe the cluster. Each is optional, since a second run changes only what it names.

use std::net::Ipv4Addr;

use ipnet::IpNet;

use super::{baking::BakeFlags, provider::image_name};
use crate::{
    api::source::TemplateSelector,
    blueprint::{Blueprint, Source},
    cli::{
        downloads::DownloadFlags,
        values::{self, Addresses, Unquoted, Version, trimmed},
    },
};

#[derive(clap::Args, Debug, Default)]
#[group(skip)]
pub(super) struct Flags {
    /// The number of control-plane machines [default: 1]
    #[arg(long, help_heading = "Machines", value_name = "N", value_parser = values::control_planes)]
    pub control_planes: Option<u32>,
    /// The number of workers; with 0 the control plane takes the workloads [default: 2]
    #[arg(long, help_heading = "Machines", value_name = "N", value_parser = values::workers)]
    pub workers: Option<u32>,
    /// Such as v1.34.3; with --template, the one in it. An upgrade goes one minor version at a time
    #[arg(long, help_heading = "Machines", value_name = "VERSION")]
    pub kubernetes_version: Option<Version>,
    /// [default: 2]
    #[arg(long, help_heading = "Machines", value_name = "N", value_parser = trimmed::<u32>)]
    control_plane_cores: Option<u32>,
    /// [default: 4Gi]
    #[arg(long, help_heading = "Machines", value_name = "SIZE", value_parser = values::memory_mib)]
    control_plane_memory: Option<u64>,
    /// [default: 20Gi]
    #[arg(long, help_heading = "Machines", value_name = "SIZE", value_parser = values::disk_gib)]
    control_plane_disk: Option<u64>,
    /// [default: 2]
    #[arg(long, help_heading = "Machines", value_name = "N", value_parser = trimmed::<u32>)]
    worker_cores: Option<u32>,
    /// [default: 4Gi]
    #[arg(long, help_heading = "Machines", value_name = "SIZE", value_parser = values::memory_mib)]
    worker_memory: Option<u64>,
    /// [default: 20Gi]
    #[arg(long, help_heading = "Machines", value_name = "SIZE", value_parser = values::disk_gib)]
    worker_disk: Option<u64>,
    /// Clone this VM template, which has Kubernetes installed [default: Ubuntu's cloud image]
    #[arg(long, help_heading = "Machines", value_name = "VMID|NAME", value_parser = trimmed::<String>)]
    pub template: Option<String>,
    /// Another Ubuntu or Debian cloud image
    #[arg(long, help_heading = "Machines", value_name = "URL", value_parser = Unquoted(values::url), conflicts_with = "template")]
    image_url: Option<String>,
    /// That image's checksum, as sha256:HEX
    #[arg(long, help_heading = "Machines", value_name = "SUM", value_parser = trimmed::<String>, requires = "image_url")]
    image_checksum: Option<String>,
    #[command(flatten)]
    pub bake: BakeFlags,
    /// A public key for root, or a file of them; repeat it for more [default: yours, from ~/.ssh]
    #[arg(long, help_heading = "Machines", value_name = "FILE|KEY")]
    pub ssh_key: Vec<String>,

    /// A free address for the Kubernetes API, outside the DHCP range
    #[arg(long, help_heading = "Network", value_name = "ADDRESS[/PREFIX]", value_parser = values::endpoint)]
    pub endpoint: Option<(Ipv4Addr, Option<u8>)>,
    /// Hold the endpoint with an HAProxy VM, in place of kube-vip
    #[arg(long, help_heading = "Network")]
    pub load_balancer: bool,
    /// Static addresses for the machines, such as 192.0.2.20-192.0.2.39/24 [default: DHCP]
    #[arg(long, help_heading = "Network", value_name = "FIRST-LAST/PREFIX", value_parser = values::addresses)]
    pub addresses: Option<Addresses>,
    /// The gateway, for --addresses and --load-balancer
    #[arg(long, help_heading = "Network", value_name = "ADDRESS", value_parser = values::address)]
    pub gateway: Option<Ipv4Addr>,
    /// DNS servers [default: those from DHCP, or else the gateway]
    #[arg(long, help_heading = "Network", value_name = "ADDRESS,...", value_delimiter = ',', value_parser = values::address)]
    pub dns: Vec<Ipv4Addr>,
    /// The bridge or VNet [default: the VM template's, or the one with the hosts' gateway]
    #[arg(long, help_heading = "Network", value_name = "NAME", value_parser = trimmed::<String>)]
    bridge: Option<String>,
    /// A VLAN tag on that bridge
    #[arg(long, help_heading = "Network", value_name = "TAG", value_parser = values::vlan)]
    vlan: Option<u32>,
    /// [default: 10.244.0.0/16]
    #[arg(long, help_heading = "Network", value_name = "CIDR", value_parser = values::pod_cidr)]
    pod_cidr: Option<IpNet>,
    /// [default: 10.96.0.0/12]
    #[arg(long, help_heading = "Network", value_name = "CIDR", value_parser = values::service_cidr)]
    service_cidr: Option<IpNet>,

    /// The storage for the VMs' disks [default: the VM template's, or one that all hosts have, shared if possible]
    #[arg(long, help_heading = "Proxmox", value_name = "NAME", value_parser = trimmed::<String>)]
    pub storage: Option<String>,
    /// The storage for seeds and images [default: "capve", which is made with the token]
    #[arg(long, help_heading = "Proxmox", value_name = "NAME", value_parser = trimmed::<String>)]
    file_storage: Option<String>,
    /// A resource pool for the VMs
    #[arg(long, help_heading = "Proxmox", value_name = "NAME", value_parser = trimmed::<String>)]
    pool: Option<String>,
    /// The hosts to put VMs on [default: all]
    #[arg(long, help_heading = "Proxmox", value_name = "HOST,...", value_delimiter = ',', value_parser = trimmed::<String>)]
    pub allowed_hosts: Vec<String>,
    /// The Nodes' region label [default: pve]
    #[arg(long, help_heading = "Proxmox", value_name = "NAME", value_parser = trimmed::<String>)]
    region: Option<String>,

    #[command(flatten)]
    downloads: DownloadFlags,
    /// Another image of kube-vip
    #[arg(long, help_heading = "Downloads", value_name = "IMAGE", value_parser = image_name)]
    kube_vip_image: Option<String>,
}

impl Flags {
    /// Writes into `cluster` each flag that stands by itself. `choices` settles those that need another, or a file.
    pub fn apply_to(&self, cluster: &mut Blueprint) {
        fn set<T: Clone>(field: &mut T, flag: &Option<T>) {
            flag.iter().for_each(|value| field.clone_from(value));
        }
        fn set_some<T: Clone>(field: &mut Option<T>, flag: &Option<T>) {
            set(field, &flag.clone().map(Some));
        }
        fn set_list<T, U: Clone + Into<T>>(field: &mut Vec<T>, flag: &[U]) {
            if !flag.is_empty() {
                *field = flag.iter().cloned().map(Into::into).collect();
            }
        }
        let Blueprint { control_plane, workers, network, proxmox, downloads, .. } = cluster;
        set(&mut control_plane.count, &self.control_planes);
        set(&mut control_plane.cores, &self.control_plane_cores);
        set(&mut control_plane.memory_mib, &self.control_plane_memory);
        set(&mut control_plane.disk_gib, &self.control_plane_disk);
        set(&mut workers.count, &self.workers);
        set(&mut workers.cores, &self.worker_cores);
        set(&mut workers.memory_mib, &self.worker_memory);
        set(&mut workers.disk_gib, &self.worker_disk);

        set_list(&mut network.dns_servers, &self.dns);
        set_some(&mut network.bridge, &self.bridge);
        set_some(&mut network.vlan, &self.vlan);
        set(&mut network.pods, &self.pod_cidr);
        set(&mut network.services, &self.service_cidr);

        set_some(&mut proxmox.storage, &self.storage);
        set_some(&mut proxmox.file_storage, &self.file_storage);
        set_some(&mut proxmox.resource_pool, &self.pool);
        set_list(&mut proxmox.hosts, &self.allowed_hosts);
        set(&mut proxmox.region, &self.region);

        *downloads = self.downloads.over(downloads.clone());

        set(&mut cluster.kubernetes_version, &self.kubernetes_version.map(|version| version.to_string()));
        set(&mut cluster.endpoint.host, &self.endpoint.map(|(address, _)| address.to_string()));
        set(&mut cluster.kube_vip.image, &self.kube_vip_image);
        set(&mut cluster.source, &self.source());
    }

    fn source(&self) -> Option<Source> {
        let image =
            self.image_url.clone().map(|url| Source::Image { url, checksum: self.image_checksum.clone() });
        let template = self.template.as_deref().map(|template| match template.parse() {
            Ok(vmid) => TemplateSelector { vmid: Some(vmid), ..TemplateSelector::default() },
            Err(_) => TemplateSelector { name: Some(template.into()), ..TemplateSelector::default() },
        });
        image.or(template.map(Source::Template))
    }
}
