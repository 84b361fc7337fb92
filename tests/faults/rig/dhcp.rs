//! A DHCP server that changes its mind while a guest runs. Proxmox sees nothing of that.

use std::{collections::BTreeMap, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use pve_sim::{Boot, Guest, Seed};
use serde_json::Value;

use super::Rig;

/// The address that a guest has now, by the one that it was first given.
pub type Leases = Arc<Mutex<BTreeMap<String, String>>>;

impl Rig {
    pub fn change_lease(&self, first: &str, now: &str) {
        self.note(format!("the guest that had {first} has {now}"));
        self.leases.lock().insert(first.into(), now.into());
    }
}

pub struct Leased(pub Arc<dyn Guest>, pub Leases);

impl Guest for Leased {
    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>> {
        let renumber = |mut reply: Value| {
            let interfaces = reply.get_mut("return").and_then(Value::as_array_mut).into_iter().flatten();
            for entry in interfaces.filter_map(|it| it.get_mut("ip-addresses")?.as_array_mut()).flatten() {
                if let Some(now) =
                    entry["ip-address"].as_str().and_then(|first| self.1.lock().get(first).cloned())
                {
                    entry["ip-address"] = now.into();
                }
            }
            reply
        };
        self.0.agent(request).map(move |reply| reply.map(renumber)).boxed()
    }

    fn power_on(&self, boot: &Boot) {
        self.0.power_on(boot);
    }

    fn power_off(&self) {
        self.0.power_off();
    }

    fn media_changed(&self, seed: Option<&Seed>) {
        self.0.media_changed(seed);
    }

    fn obeys_shutdown(&self) -> bool {
        self.0.obeys_shutdown()
    }
}
