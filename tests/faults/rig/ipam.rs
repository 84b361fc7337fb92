//! A stand-in for an IPAM provider. It gives out the lowest free address, so one let go is soon reused.
//! As the in-cluster provider does, it frees an address as soon as its claim is being deleted, whatever finalizers that has.

use capve::capi::{IpAddress, IpAddressClaim};
use serde_json::{Value, json};

use super::{json::Meta, store::Kube};

/// A reference to a pool. Every pool exists, and the one called `empty` is exhausted.
pub fn from_pool(name: &str) -> Value {
    json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name})
}

pub fn serve(kube: &Kube) {
    for claim in kube.all_json::<IpAddressClaim>() {
        let id = claim.id();
        if claim.is_deleting() {
            kube.delete::<IpAddress>(&id);
            continue;
        }
        if claim["spec"]["poolRef"]["name"] == "empty" || !claim["status"].is_null() {
            continue;
        }
        if !kube.exists::<IpAddress>(&id) {
            let taken = kube.all_json::<IpAddress>();
            let mut addresses = (100..=254).map(|host| format!("192.0.2.{host}"));
            let address = addresses.find(|address| taken.iter().all(|it| it["spec"]["address"] != *address));
            let address = json!({
                "metadata": {"ownerReferences": [claim.as_owner()]},
                "spec": {"address": address, "prefix": 24, "gateway": "192.0.2.1"},
            });
            kube.create::<IpAddress>(&id, address);
        }
        kube.patch::<IpAddressClaim>(&id, json!({"status": {"addressRef": {"name": claim.name()}}}));
    }
}
