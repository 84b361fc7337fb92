//! When a machine last asked and when it may try again. The planner reads this only to space its calls out, so
//! losing it in a restart costs a call and never changes a decision.

use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    api::{Reason, State},
    proxmox::Vmid,
    time::{after, back_off},
    vm::{Record, spec::desired::Identity},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// For a value that Proxmox refuses, which only a person mends.
const SLOWEST_RETRY_OF_REFUSED: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, Default)]
pub struct Pace {
    pub retry: Option<Retry>,
    /// The VM that a live read has shown to be the machine's since the manager started.
    pub proved: Option<(Uuid, Vmid)>,
    /// When the VM's presence was last read live.
    pub verified_at: Option<Timestamp>,
    /// When the guest was last asked anything.
    pub polled_at: Option<Timestamp>,
    /// When all the evidence was last gathered from the guest.
    pub thorough_at: Option<Timestamp>,
    /// The guest agent answered the last call.
    pub heard: bool,
    /// The guest has been asked since its Node appeared.
    pub polled_with_node: bool,
    /// The guest's DHCP address may have changed since it was last asked.
    pub is_address_due: bool,
    /// The boot that the Node last reported from, and whether it was healthy.
    node_seen: Option<(String, bool)>,
}

/// The back-off after calls have failed in a way that may pass.
#[derive(Clone, Debug)]
pub struct Retry {
    pub state: State,
    pub retry_at: Timestamp,
    count: u32,
}

impl Pace {
    pub(crate) fn has_proved(&self, record: &Record) -> bool {
        record.vm.as_ref().is_some_and(|attempt| self.proved == Some((record.uuid, attempt.at.vmid)))
    }

    /// A guest that reboots, or whose Node turns unhealthy, may have a new address. Proxmox shows neither.
    pub(crate) fn see_node(&mut self, identity: &Identity) {
        let Some(boot_id) = &identity.boot_id else { return };
        let before = self.node_seen.replace((boot_id.clone(), identity.is_healthy));
        self.is_address_due |=
            before.is_some_and(|(id, was_healthy)| id != *boot_id || (was_healthy && !identity.is_healthy));
    }

    pub fn retry_later(&mut self, state: State, now: Timestamp) {
        let count = self.retry.as_ref().map_or(0, |retry| retry.count).saturating_add(1);
        let is_refused = state.reason == Reason::InvalidConfiguration;
        let slowest = if is_refused { SLOWEST_RETRY_OF_REFUSED } else { SLOWEST_RETRY };
        self.retry =
            Some(Retry { state, retry_at: after(now, back_off(count, FIRST_RETRY, slowest)), count });
    }
}
