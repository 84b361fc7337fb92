//! The guests' outside world: a bridge with no route out, DHCP, DNS, and servers for packages and images.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::cgroup::Cgroup;
use super::requirements::tool;
use super::{Link, assembled, file_server};
use crate::process::Process;
use crate::sandbox::ensure_isolated;

const BRIDGE: &str = "vmbr0";
/// The name under which guests find Proxmox. Its certificate is made out to this.
pub(super) const PROXMOX_HOST: &str = "pve1";
/// Where `capve up` has a cluster fetch Flannel. The file server answers with the lab's CNI.
const FLANNEL_HOST: &str = "github.com";

/// All that the scenarios of one run share.
pub struct Network {
    pub link: Arc<Link>,
    /// The parent of the guests' cgroups.
    pub(super) cgroup: Cgroup,
    _dnsmasq: Process,
    _leases: NamedTempFile,
    _file_servers: [AbortOnDropHandle<()>; 2],
}

impl Network {
    /// The lab's own address: the guests' gateway, name server and file server.
    pub const GATEWAY: Ipv4Addr = Self::address(1);
    pub const PREFIX: u8 = 24;
    /// This host has the files of each other one under `/HOST`.
    pub const MIRROR: &str = "mirror.lab.test";

    /// An address on the bridge. DHCP hands out those from 100 up.
    pub const fn address(host: u8) -> Ipv4Addr {
        Ipv4Addr::new(203, 0, 113, host)
    }

    /// Must be called once, in a program that [`super::enclose`] has started, before any other part of the lab.
    pub async fn start() -> Result<Self> {
        ensure_isolated()?;
        let cgroup = Cgroup::of_lab()?;
        let management = cgroup.child("management");
        management.create()?;
        management.join()?;

        // Without an address of its own a bridge takes one from its ports, which come and go.
        ip(&format!("link add {BRIDGE} up address 02:00:00:00:00:01 type bridge"))?;
        ip(&format!("address add {}/{} dev {BRIDGE}", Self::GATEWAY, Self::PREFIX))?;
        let leases = NamedTempFile::new()?;
        let dnsmasq = dnsmasq(&leases).await?;
        let link = Arc::<Link>::default();
        let file_servers = file_server::start(Self::GATEWAY, &link).await?;
        Ok(Self { link, cgroup, _dnsmasq: dnsmasq, _leases: leases, _file_servers: file_servers })
    }
}

async fn dnsmasq(leases: &NamedTempFile) -> Result<Process> {
    let mut hosts = vec![PROXMOX_HOST.to_owned(), FLANNEL_HOST.to_owned(), Network::MIRROR.to_owned()];
    for folder in fs::read_dir(assembled("www")).context("listing the lab's hosts")? {
        hosts.push(folder?.file_name().to_string_lossy().into_owned());
    }
    let mut dnsmasq = tool("dnsmasq");
    dnsmasq
        .args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"])
        .args(["--bind-interfaces", "--dhcp-authoritative", "--no-ping"])
        .arg(format!("--interface={BRIDGE}"))
        .arg(format!("--dhcp-range={},{},infinite", Network::address(100), Network::address(254)))
        .arg(format!("--dhcp-leasefile={}", leases.path().display()))
        .args(hosts.iter().map(|host| format!("--host-record={host},{}", Network::GATEWAY)));
    let process = Process::spawn("dnsmasq", &mut dnsmasq)?;
    process
        .wait_until_serving(async || Ok(TcpStream::connect((Network::GATEWAY, 53)).await.map(drop)?))
        .await?;
    Ok(process)
}

/// Gives the network namespace of the process `pid` a NIC on the bridge.
pub(super) fn plug_in(pid: u32, index: usize, mac: &str) -> Result<()> {
    let guest_end = format!("name eth{index} address {mac} netns {pid}");
    ip(&format!("link add v{pid}n{index} up master {BRIDGE} type veth peer {guest_end}"))
}

/// Runs `ip` in the network namespace of the process `pid`.
pub(super) fn ip_in(pid: u32, arguments: &str) -> Result<()> {
    run("nsenter", &format!("--net --target {pid} ip {arguments}"))
}

fn ip(arguments: &str) -> Result<()> {
    run("ip", arguments)
}

fn run(program: &str, arguments: &str) -> Result<()> {
    let output = tool(program).args(arguments.split(' ')).output()?;
    ensure!(
        output.status.success(),
        "{program} {arguments}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
