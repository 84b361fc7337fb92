//! The `ProxmoxAvailable` condition. The regular read of the inventory for it is also what notices drift in VMs.

use std::{sync::Arc, time::Duration};

use crate::{
    api::{Reason, State},
    controllers::shared::Context,
    datacenter::{Datacenter, INVENTORY_PERIOD},
    proxmox::Host,
    time::between,
};

/// The state of Proxmox, and the time until its inventory is to be read again.
pub async fn probe(context: &Context, datacenter: &Result<Arc<Datacenter>, State>) -> (State, Duration) {
    let snapshot = match datacenter {
        Ok(datacenter) => datacenter.inventory().await.map_err(State::from),
        Err(state) => Err(state.clone()),
    };
    let snapshot = match snapshot {
        Ok(snapshot) => snapshot,
        Err(state) => return (state, INVENTORY_PERIOD / 2),
    };
    let inventory = &snapshot.inventory;
    let offline: Vec<_> = inventory.offline().map(Host::as_str).collect();
    let state = if let Err(error) = inventory.check_quorum() {
        error.into()
    } else if inventory.storages.is_empty() {
        let detail = "the token sees no storage, as one without an ACL of its own does not: `capve setup` prints \
                      the commands that grant what it needs, and `capve doctor` checks them";
        State::new(Reason::PermissionDenied, detail)
    } else if offline.is_empty() {
        Reason::Available.into()
    } else {
        State::new(Reason::Available, format!("offline: {}", offline.join(", ")))
    };
    (state, INVENTORY_PERIOD.saturating_sub(between(snapshot.taken_at, context.now())))
}
