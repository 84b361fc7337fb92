//! Noticing that a control-plane machine has lost its DHCP address.
//!
//! etcd and the API server are bound to the address that the machine had when kubeadm ran, and do not start on
//! another. A guest can reboot without Proxmox seeing it, so such a machine is asked for as long as it is unhealthy.

use std::{net::IpAddr, time::Duration};

use jiff::Timestamp;

use crate::{
    time::between,
    vm::{
        Desired,
        record::{Attempt, Boot, LostAddress},
    },
};

pub(super) const POLL_EVERY: Duration = Duration::from_secs(60);
/// How long the address may be away before that counts as a failure. This outlasts a reboot and a renewal.
const PATIENCE: Duration = Duration::from_secs(2 * 60);
/// A machine that is still healthy after so long has moved to its new address, as a k3s server can. Cluster API
/// keeps a Machine's conditions for 5 minutes after it has lost the cluster's API.
const SURVIVED: Duration = Duration::from_secs(10 * 60);

/// Whether the machine depends on an address that DHCP may take away.
pub(super) fn is_watched(desired: &Desired, attempt: &Attempt, boot: &Boot) -> bool {
    desired.identity.is_control_plane
        && desired.has_node()
        && attempt.leases.is_empty()
        && !boot.addresses.is_empty()
}

/// Whether the machine may be failing for the loss of that address.
pub(super) fn is_in_doubt(desired: &Desired, attempt: &Attempt, boot: &Boot) -> bool {
    is_watched(desired, attempt, boot) && (!desired.identity.is_healthy || boot.lost_address.is_some())
}

/// What is lost, now that the guest has `reported` its addresses.
pub(super) fn loss(
    boot: &Boot,
    reported: &[IpAddr],
    is_healthy: bool,
    now: Timestamp,
) -> Option<LostAddress> {
    let (address, since) = match &boot.lost_address {
        Some(lost) => (lost.address, lost.since),
        // kubeadm takes an IPv4 address where there is one.
        None => (*boot.addresses.iter().min_by_key(|address| address.is_ipv6())?, now),
    };
    let away_for = between(since, now);
    let is_over = reported.contains(&address) || (is_healthy && away_for >= SURVIVED);
    (!is_over).then_some(LostAddress { address, since, is_fatal: !is_healthy && away_for >= PATIENCE })
}
