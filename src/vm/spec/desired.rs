//! What a machine should be: its spec, its cluster's, and what Cluster API says of it, with defaults filled in.

use std::{ops::RangeInclusive, time::Duration};

use jiff::Timestamp;
use secrecy::SecretSlice;

pub use super::hosts::HostRules;
use super::{
    hardware::Hardware,
    network::{Network, StaticAddress},
    source::Source,
};
use crate::{
    api::{
        PveClusterSpec, PveMachineSpec, State,
        machine::{BootstrapCheck, Settings, Timeouts},
        names::Name,
        units::Span,
    },
    time::after,
};

/// How the line starts by which we know a VM as ours.
pub(crate) const MARKER_PREFIX: &str = "capve:";

const DEFAULT_VMIDS: RangeInclusive<u32> = 1000..=999_999;
const DEFAULT_CREATE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const DEFAULT_BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const DEFAULT_HOST_DOWN_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// What a pass works towards.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Exist(&'a Desired, &'a BootInputs),
    Gone,
}

/// What other providers must supply before a VM can be made. An error says why it is not there yet.
pub struct BootInputs {
    /// The bootstrap data.
    pub data: Result<SecretSlice<u8>, State>,
    /// The static addresses.
    pub leases: Result<Vec<StaticAddress>, State>,
}

/// What Cluster API says of a machine.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub name: String,
    /// Machines of one group are spread over hosts.
    pub group: String,
    pub kubernetes_version: Option<String>,
    /// The failure domains that it may be in. Empty: any.
    pub domains: Vec<String>,
    pub node: Node,
    pub is_control_plane: bool,
    /// Cluster API finds its Node, and any control plane on it, in good order.
    pub is_healthy: bool,
    /// The name of its Cluster.
    pub cluster: String,
    /// The boot that its Node last reported from.
    pub boot_id: Option<String>,
    /// Why no new machine can take its place when its host is drained.
    pub irreplaceable: Option<&'static str>,
}

impl Identity {
    fn tags(&self) -> Vec<String> {
        let role = match (self.node, self.is_control_plane) {
            (Node::Never, _) => "load-balancer",
            (_, true) => "control-plane",
            (_, false) => "worker",
        };
        let tags = [format!("cluster-{}", self.cluster), format!("role-{role}")];
        if self.cluster.is_empty() { Vec::new() } else { tags.into() }
    }
}

/// Whether the machine has become a Kubernetes Node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Node {
    #[default]
    Awaited,
    Joined,
    /// The VM is not meant to become a Node, as a load balancer's is not.
    Never,
}

#[derive(Clone, Debug)]
pub struct Desired {
    pub identity: Identity,
    pub hostname: String,
    pub source: Source,
    /// The template's snapshot to clone.
    pub snapshot: Option<String>,
    pub notes: String,
    pub hardware: Hardware,
    pub network: Network,
    pub hosts: HostRules,
    pub max_memory_percent: u64,
    pub vmids: RangeInclusive<u32>,
    pub resource_pool: Option<String>,
    pub seed_storage: Option<String>,
    pub region: Option<String>,
    /// The spec's tags, in lower case, as Proxmox keeps them.
    pub tags: Vec<String>,
    /// The firewall's security groups, likewise.
    pub security_groups: Vec<String>,
    pub high_availability: bool,
    pub install_agent: bool,
    pub create_timeout: Duration,
    pub bootstrap_timeout: Duration,
    pub check: BootstrapCheck,
    /// The VM boots only once, so it is left as it is after its verdict.
    pub is_temporary: bool,
}

impl Desired {
    pub fn new(
        identity: Identity,
        machine: &PveMachineSpec,
        cluster: &PveClusterSpec,
    ) -> Result<Self, State> {
        let settings = &machine.settings;
        let source = Source::new(machine).map_err(State::invalid)?;
        let from_image = matches!(source, Source::Image(_));
        let Timeouts { create, bootstrap, .. } = settings.timeouts.clone().unwrap_or_default();
        host_down_timeout(settings)?;
        let groups = settings.firewall.iter().flat_map(|firewall| &firewall.security_groups);
        Ok(Self {
            hostname: hostname(&identity.name),
            snapshot: machine
                .source
                .template
                .as_ref()
                .and_then(|it| it.snapshot.as_ref())
                .map(Name::to_string),
            notes: notes(settings)?,
            hardware: Hardware::new(settings, from_image).map_err(State::invalid)?,
            network: Network::new(settings, cluster, from_image).map_err(State::invalid)?,
            hosts: HostRules::new(&identity, &settings.hosts, cluster),
            max_memory_percent: cluster
                .placement
                .as_ref()
                .and_then(|rules| rules.max_memory_percent)
                .unwrap_or(100)
                .into(),
            vmids: settings
                .vmid_range
                .or(cluster.vmid_range)
                .map_or(DEFAULT_VMIDS, |range| range.start..=range.end),
            resource_pool: settings
                .resource_pool
                .as_ref()
                .or(cluster.resource_pool.as_ref())
                .map(ToString::to_string),
            seed_storage: cluster.seed_storage.as_ref().map(Name::to_string),
            region: cluster.region.as_ref().map(Name::to_string),
            tags: settings.tags.iter().map(|tag| tag.as_str().to_ascii_lowercase()).collect(),
            security_groups: groups.map(|group| group.as_str().to_ascii_lowercase()).collect(),
            high_availability: settings.high_availability.unwrap_or(false),
            install_agent: settings.install_guest_agent.unwrap_or(from_image),
            create_timeout: timeout("create", create, DEFAULT_CREATE_TIMEOUT)?,
            bootstrap_timeout: timeout("bootstrap", bootstrap, DEFAULT_BOOTSTRAP_TIMEOUT)?,
            check: settings.bootstrap_check.unwrap_or_default(),
            is_temporary: false,
            source,
            identity,
        })
    }

    pub fn has_node(&self) -> bool {
        self.identity.node == Node::Joined
    }

    /// The spec's tags and, unless the VM goes without them, those for the cluster and the role.
    pub(crate) fn all_tags(&self, without_ours: bool) -> Vec<String> {
        let ours = self.identity.tags().into_iter().filter(|tag| !without_ours && !self.tags.contains(tag));
        self.tags.iter().cloned().chain(ours).collect()
    }

    /// When a replacement that was asked for at `since` should have come up.
    pub(crate) fn replacement_deadline(&self, since: Timestamp) -> Timestamp {
        after(since, self.create_timeout.saturating_add(self.bootstrap_timeout))
    }
}

fn notes(settings: &Settings) -> Result<String, State> {
    let notes = settings.notes.as_deref().unwrap_or_default().trim();
    if notes.lines().any(|line| line.trim_start().starts_with(MARKER_PREFIX)) {
        return Err(State::invalid(format!(
            "notes: no line may start with `{MARKER_PREFIX}`, which marks the VM as its machine's"
        )));
    }
    Ok(notes.to_owned())
}

pub(crate) fn host_down_timeout(settings: &Settings) -> Result<Duration, State> {
    let given = settings.timeouts.as_ref().and_then(|timeouts| timeouts.host_down.clone());
    timeout("hostDown", given, DEFAULT_HOST_DOWN_TIMEOUT)
}

fn timeout(field: &str, given: Option<Span>, default: Duration) -> Result<Duration, State> {
    given
        .map_or(Ok(default), |span| span.duration())
        .map_err(|mend| State::invalid(format!("timeouts.{field} {mend}")))
}

/// An object's name as one DNS label. A long one keeps its end, where Cluster API puts what is unique.
pub(crate) fn hostname(name: &str) -> String {
    const MAX: usize = 63;
    const TAIL: usize = 20;
    let label = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    match label.len() {
        length if length > MAX => format!("{}{}", &label[..MAX - TAIL], &label[length - TAIL..]),
        _ => label,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_object_name_makes_a_hostname() {
        assert_eq!(hostname("prod.eu-md-0-abcde"), "prod-eu-md-0-abcde");
        let long = hostname(&format!("{}-x7k2p", "a".repeat(200)));
        assert!(long.len() == 63 && long.ends_with("-x7k2p"), "{long}");
    }
}
