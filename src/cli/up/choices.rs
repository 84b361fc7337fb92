//! Settles what the flags leave open: by what Proxmox and this computer show, or by asking.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use ipnet::Ipv4Net;

use super::flags::Flags;
use crate::{
    blueprint::{Blueprint, Source, StaticAddresses, Subnet, TEMPLATE_KUBERNETES_VERSION},
    cli::{
        ask::{Ask, Stop},
        survey::Survey,
        values,
    },
};

const DEFAULT_WORKERS: u32 = 2;
const KEY_FILES: [&str; 3] = ["id_ed25519.pub", "id_ecdsa.pub", "id_rsa.pub"];

pub(super) struct Choices<'a> {
    pub flags: &'a Flags,
    pub survey: &'a Survey,
    pub ask: Ask,
}

impl Choices<'_> {
    pub async fn new_cluster(&self, name: &str, namespace: &str) -> Result<Blueprint, Stop> {
        let mut cluster = Blueprint { namespace: namespace.into(), ..Blueprint::new(name, "") };
        cluster.workers.count = DEFAULT_WORKERS;
        self.flags.apply_to(&mut cluster);
        if matches!(cluster.source, Source::Template(_)) {
            if self.flags.kubernetes_version.is_none() {
                let (question, default) =
                    ("Kubernetes version in the VM template:", Some(TEMPLATE_KUBERNETES_VERSION));
                let version = self.ask.text(
                    question,
                    "--kubernetes-version",
                    default,
                    str::parse::<values::Version>,
                )?;
                cluster.kubernetes_version = version.to_string();
            }
        } else if !self.survey.is_empty() {
            self.survey.choose_bridge_and_storage(&mut cluster, self.ask)?;
        }
        if self.flags.endpoint.is_none() {
            cluster.endpoint.host = self.ask_for_endpoint(&cluster).await?.to_string();
        }
        if self.flags.ssh_key.is_empty() {
            cluster.ssh_keys = self.own_ssh_keys()?;
        }
        self.complete(cluster)
    }

    pub fn changed_cluster(&self, stored: &Blueprint) -> Result<Blueprint, Stop> {
        let mut cluster = stored.clone();
        self.flags.apply_to(&mut cluster);
        self.complete(cluster)
    }

    async fn ask_for_endpoint(&self, cluster: &Blueprint) -> Result<Ipv4Addr, Stop> {
        // A silent address may be that of a machine that is off, so only a person may accept it.
        let proposal = match self.ask.is_interactive() {
            true => self
                .survey
                .free_address(cluster, self.flags.addresses)
                .await
                .map(|address| address.to_string()),
            false => None,
        };
        let question = "A free address for the Kubernetes API, outside the DHCP range:";
        self.ask.text(question, "--endpoint", proposal.as_deref(), values::address)
    }

    fn own_ssh_keys(&self) -> Result<Vec<String>, Stop> {
        let folder = std::env::home_dir().unwrap_or_default().join(".ssh");
        let found = KEY_FILES
            .iter()
            .find_map(|file| values::public_keys(&fs::read_to_string(folder.join(file)).ok()?).ok());
        let parse = |answer: &str| if answer.is_empty() { Ok(Vec::new()) } else { ssh_keys(answer) };
        found.map_or_else(
            || self.ask.text("A public SSH key or its file, or nothing:", "--ssh-key", Some(""), parse),
            Ok,
        )
    }

    /// Settles the flags that need a file or one another.
    fn complete(&self, mut cluster: Blueprint) -> Result<Blueprint, Stop> {
        let flags = self.flags;
        if !flags.ssh_key.is_empty() {
            let keys: Result<Vec<_>, _> = flags.ssh_key.iter().map(|key| ssh_keys(key)).collect();
            cluster.ssh_keys = keys.map_err(|mend| format!("--ssh-key {mend}"))?.concat();
        }
        let known =
            cluster.network.addresses.as_ref().map(|pool| pool.subnet).or(cluster.endpoint.load_balancer);
        if known.is_none() && flags.addresses.is_none() && !flags.load_balancer {
            let unused = "--gateway is only for --addresses and --load-balancer: DHCP brings its own";
            return if flags.gateway.is_some() { Err(unused.to_owned().into()) } else { Ok(cluster) };
        }
        let subnet = self.subnet(&cluster, known)?;
        let ranges = flags.addresses.map(|range| vec![format!("{}-{}", range.first, range.last)]);
        let ranges = ranges.or(cluster.network.addresses.take().map(|pool| pool.ranges));
        cluster.network.addresses = ranges.map(|ranges| StaticAddresses { ranges, subnet });
        if flags.load_balancer || cluster.endpoint.load_balancer.is_some() {
            cluster.endpoint.load_balancer = Some(subnet);
        }
        let servers = &cluster.network.dns_servers;
        if servers.is_empty()
            || flags.dns.is_empty() && known.is_some_and(|known| *servers == [known.gateway])
        {
            cluster.network.dns_servers = vec![subnet.gateway];
        }
        Ok(cluster)
    }

    /// The subnet of the machines that get no address from DHCP.
    fn subnet(&self, cluster: &Blueprint, known: Option<Subnet>) -> Result<Subnet, Stop> {
        let flags = self.flags;
        let endpoint = values::address(&cluster.endpoint.host).unwrap_or(Ipv4Addr::UNSPECIFIED);
        let hosts = self.survey.subnet_of(cluster).filter(|(subnet, _)| subnet.contains(&endpoint));
        let given = match (flags.addresses.map(|range| range.prefix), flags.endpoint.and_then(|(_, it)| it)) {
            (Some(machines), Some(own)) if machines != own => {
                return Err(format!(
                    "--addresses has /{machines} and --endpoint /{own}: give both the subnet's prefix"
                )
                .into());
            }
            (machines, own) => machines.or(own),
        };
        let prefix =
            given.or(known.map(|known| known.prefix)).or(hosts.map(|(subnet, _)| subnet.prefix_len()));
        let parse = |text: &str| {
            text.trim_start_matches('/')
                .parse()
                .ok()
                .filter(|&prefix| Ipv4Net::new(endpoint, prefix).is_ok())
                .ok_or("must be a number such as 24")
        };
        let prefix = prefix.map_or_else(
            || self.ask.text("The subnet's prefix:", "--endpoint ADDRESS/PREFIX", None, parse),
            Ok,
        )?;

        let proposal = hosts
            .and_then(|(_, gateway)| gateway)
            .filter(|_| self.ask.is_interactive())
            .map(|it| it.to_string());
        let ask = || {
            self.ask.text("The gateway:", "--gateway", proposal.as_deref(), values::address).map(IpAddr::from)
        };
        let gateway =
            flags.gateway.map(IpAddr::from).or(known.map(|known| known.gateway)).map_or_else(ask, Ok)?;
        Ok(Subnet { prefix, gateway })
    }
}

/// The keys in a file, or the key itself.
fn ssh_keys(answer: &str) -> Result<Vec<String>, &'static str> {
    let in_home = answer.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    let text = fs::read_to_string(in_home.unwrap_or_else(|| PathBuf::from(answer.trim())));
    values::public_keys(text.as_deref().unwrap_or(answer))
}
