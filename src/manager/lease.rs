//! Leader election on a Lease.
//!
//! Every write carries the `resourceVersion` that was read, and all timing is on our own monotonic
//! clock. A leader stops well before anyone else may think that its Lease has run out.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, ResourceExt, api::ObjectMeta};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::controllers::Options;

const LEASE_SECONDS: i32 = 15;
const RENEW_WITHIN: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);

pub struct Leadership {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// The version of another's Lease, and since when it has stood unchanged.
    watched: Option<(Option<String>, Instant)>,
    /// When the last renewal that worked was begun.
    renewed_at: Instant,
}

impl Leadership {
    /// Controllers that serve different objects have different Leases.
    pub fn new(kube: Client, namespace: &str, options: &Options) -> Self {
        let name = match (&options.namespace, &options.watch_filter) {
            (None, None) => "capve".to_owned(),
            (namespace, filter) => {
                let scope = [namespace, filter].map(|part| part.as_deref().unwrap_or_default()).join("/");
                format!("capve-{}", hex::encode(&Sha256::digest(scope)[..4]))
            }
        };
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "capve".into());
        let identity = format!("{host}_{}_{:08x}", std::process::id(), rand::random::<u32>());
        Self {
            api: Api::namespaced(kube, namespace),
            name,
            identity,
            watched: None,
            renewed_at: Instant::now(),
        }
    }

    pub async fn acquire(&mut self) {
        info!(lease = self.name, "waiting to become the leader");
        loop {
            match timeout(RENEW_WITHIN / 2, self.take()).await {
                Ok(Ok(true)) => return info!(identity = self.identity, "became the leader"),
                Ok(Ok(false)) => {}
                Ok(Err(error)) => warn!(%error, "cannot take the Lease"),
                Err(_) => warn!("cannot take the Lease: no answer"),
            }
            sleep(PERIOD).await;
        }
    }

    /// Renews the Lease, and ends when it is no longer certain to be ours.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.renewed_at + RENEW_WITHIN;
            let renewal = async {
                sleep(PERIOD).await;
                self.take().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(true)) => {}
                Ok(Err(error)) => warn!(%error, "cannot renew the Lease"),
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    /// Lets a standby take over at once.
    pub async fn release(&mut self) {
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            if lease
                .spec
                .as_mut()
                .and_then(|spec| spec.holder_identity.take_if(|holder| *holder == self.identity))
                .is_some()
            {
                self.api.replace(&self.name, &Default::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if let Ok(Err(error)) = timeout(PERIOD, release).await {
            warn!(%error, "cannot release the Lease");
        }
    }

    /// Takes or renews the Lease. `false`: another holds it.
    async fn take(&mut self) -> kube::Result<bool> {
        let (began, now) = (Instant::now(), Some(MicroTime(Timestamp::now())));
        let found = self.api.get_opt(&self.name).await?;
        let old = found.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let holder = old.holder_identity.as_deref().filter(|holder| !holder.is_empty());
        let is_ours = holder == Some(&self.identity);
        if holder.is_some()
            && !is_ours
            && !self.has_run_out(found.as_ref().and_then(ResourceExt::resource_version), &old)
        {
            return Ok(false);
        }
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS),
            acquire_time: if is_ours { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(
                old.lease_transitions.map_or(0, |count| count.saturating_add(i32::from(!is_ours))),
            ),
            ..LeaseSpec::default()
        });
        match found {
            Some(lease) => {
                self.api.replace(&self.name, &Default::default(), &Lease { spec, ..lease }).await?
            }
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
                self.api.create(&Default::default(), &Lease { metadata, spec }).await?
            }
        };
        self.renewed_at = began;
        Ok(true)
    }

    fn has_run_out(&mut self, version: Option<String>, spec: &LeaseSpec) -> bool {
        self.watched.take_if(|(watched, _)| *watched != version);
        let (_, since) = self.watched.get_or_insert((version, Instant::now()));
        since.elapsed().as_secs()
            >= spec.lease_duration_seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into()
    }
}
