//! The invariant that a healthy guest is never condemned. It goes by what the guest did, not by what capve saw.

use std::{net::SocketAddr, time::Duration};

use capve::{
    api::PveMachine,
    capi::{Machine, REMEDIATE_ANNOTATION},
};
use tokio::time::Instant;

use super::{Rig, json::Meta, secs, store::Revision};

/// A guest that joins just as its deadline passes may lose the race with it.
const RACE: Duration = secs(15);

impl Rig {
    pub(super) fn see_condemnation(&self, revision: &Revision) {
        self.see_machine_condemned(revision);
        self.see_balancer_condemned(revision);
    }

    /// A load balancer has no Node. It is healthy while its port accepts connections.
    fn see_balancer_condemned(&self, Revision { key, object, .. }: &Revision) {
        let failures = object["status"]["recentFailures"].items().iter();
        for failure in failures.filter(|failure| failure["reason"] == "LoadBalancerNotServing") {
            let entry = format!("{} {failure}", key.id);
            let is_new = self.referee.lock().condemned.insert(entry, Instant::now()).is_none();
            let host = object["spec"]["controlPlaneEndpoint"]["host"].text().parse();
            if is_new && host.is_ok_and(|ip| self.is_listening(SocketAddr::new(ip, 6443))) {
                self.referee.lock().object(format!("a healthy guest is never condemned: {}-lb is", key.id));
            }
        }
    }

    fn see_machine_condemned(&self, Revision { key, object, .. }: &Revision) {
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
