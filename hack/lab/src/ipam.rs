//! A stand-in for the in-cluster IPAM provider, which the lab does not build. Claims and addresses are the real kinds.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::Api;
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::{Kube, Lab, Object};

impl Lab {
    /// Answers this namespace's claims until the result is dropped. `pools` are InClusterIPPools, which need not
    /// exist in the cluster; the first of each one's `spec.addresses` is a range, `first-last`.
    #[must_use = "claims are answered only while this is kept"]
    pub fn serve_addresses(&self, pools: Vec<Value>) -> AbortOnDropHandle<()> {
        let (kube, pools) = (Kube::clone(self), Vec::from_iter(pools.into_iter().map(Object)));
        AbortOnDropHandle::new(tokio::spawn(async move {
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
                "ipam.cluster.x-k8s.io",
                "v1beta2",
                "IPAddressClaim",
            ));
            let claims = Api::<DynamicObject>::namespaced_with(kube.client(), kube.namespace(), &kind);
            let mut changes = pin!(watcher(claims, Default::default()).default_backoff().ready_chunks(1024));
            loop {
                if let Err(error) = answer_claims(&kube, &pools).await {
                    eprintln!("IPAM: {error:#}");
                }
                // An address that the garbage collector frees changes no claim.
                _ = timeout(Duration::from_secs(1), changes.next()).await;
            }
        }))
    }
}

async fn answer_claims(kube: &Kube, pools: &[Object]) -> Result<()> {
    for claim in kube.list("IPAddressClaim").await? {
        // As the real provider does, whatever finalizers the claim has.
        if claim["metadata"]["deletionTimestamp"].is_string() {
            _ = kube.delete("IPAddress", claim.name()).await;
            continue;
        }
        let pool = pools.iter().find(|pool| pool.name() == claim.text("/spec/poolRef/name"));
        if let Some(pool) = pool.filter(|_| claim["status"]["addressRef"].is_null()) {
            answer(kube, &claim, pool).await?;
        }
    }
    Ok(())
}

async fn answer(kube: &Kube, claim: &Object, pool: &Object) -> Result<()> {
    let given = kube.list("IPAddress").await?;
    if given.iter().all(|address| address.name() != claim.name()) {
        let is_free =
            |ip: &IpAddr| given.iter().all(|address| address.text("/spec/address") != ip.to_string());
        let free =
            addresses(pool.text("/spec/addresses/0"))?.find(is_free).context("the pool is exhausted")?;
        // As the claim's dependant, the address goes when the claim does.
        let owner = json!({
            "apiVersion": "ipam.cluster.x-k8s.io/v1beta2",
            "kind": "IPAddressClaim",
            "name": claim.name(),
            "uid": claim["metadata"]["uid"],
        });
        let address = json!({
            "apiVersion": "ipam.cluster.x-k8s.io/v1beta2",
            "kind": "IPAddress",
            "metadata": { "name": claim.name(), "ownerReferences": [owner] },
            "spec": {
                "address": free,
                "prefix": pool["spec"]["prefix"],
                "gateway": pool["spec"]["gateway"],
                "claimRef": { "name": claim.name() },
                "poolRef": claim["spec"]["poolRef"],
            },
        });
        kube.create(&address).await?;
    }
    kube.patch_status("IPAddressClaim", claim.name(), json!({ "addressRef": { "name": claim.name() } }))
        .await?;
    Ok(())
}

fn addresses(range: &str) -> Result<impl Iterator<Item = IpAddr>> {
    let (first, last) = range.split_once('-').context("a range is written first-last")?;
    let bits = |ip| match ip {
        IpAddr::V4(ip) => Ipv4Addr::to_ipv6_mapped(&ip).to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    Ok((bits(first.parse()?)..=bits(last.parse()?)).map(|bits| Ipv6Addr::from_bits(bits).to_canonical()))
}
