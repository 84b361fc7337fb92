//! The invariant that a healthy guest is never condemned. It goes by what the guest did, not by what capve saw.

use std::time::Duration;

use capve::{
    api::PveMachine,
    capi::{Machine, REMEDIATE_ANNOTATION},
};
use tokio::time::Instant;

use super::{Rig, json::Meta, secs, store::Revision};

/// A guest that joins just as its deadline passes may lose the race with it.
const RACE: Duration = secs(15);

impl Rig {
    pub(super) fn see_condemnation(&self, Revision { key, object, .. }: &Revision) {
        let is_failed = key.is::<PveMachine>() && object.condition("Ready")["reason"] == "BootstrapFailed";
        let is_marked = key.is::<Machine>() && object.annotation(REMEDIATE_ANNOTATION).is_some();
        let Some(record) = (is_failed || is_marked).then(|| self.record(&key.id)).flatten() else { return };
        let first_seen =
            *self.referee.lock().condemned.entry(record.provider_id()).or_insert_with(Instant::now);
        let Some(joined) = self.core.lock().nodes.get(&record.provider_id()).copied() else { return };
        // A machine whose VM has since been stopped or removed is no longer healthy.
        let is_running = self.vm(&key.id).is_some_and(|vm| vm.running);
        if is_failed || (is_running && first_seen > joined + RACE) {
            self.referee.lock().object(format!("a healthy guest is never condemned: {} is", key.id));
        }
    }
}
