//! Baking: making a VM template that has Kubernetes installed, from a stock image. It needs no Kubernetes client.
//!
//! [`plan`] says which hosts lack a copy. On each, a [`builder`] VM boots the image under the same planner and
//! verdict as a machine, and [`convert`] makes a template of it. [`catalog`] finds the templates again.

mod builder;
mod catalog;
mod convert;
mod plan;
#[cfg(test)]
mod tests;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use self::builder::Builder;
pub(crate) use self::{
    catalog::{Catalog, Template},
    plan::Plan,
};
use crate::{
    api::{State, report::Report},
    blueprint::Blueprint,
    datacenter::{Datacenter, Datacenters, Environment},
    proxmox::{self, Client, Credentials, Host, VmRef},
    vm::spec::network::StaticAddress,
};

/// How long, and how often, to look for a new template in the inventory, which lags.
const LISTING_TRIES: usize = 30;
const LISTING_EVERY: Duration = Duration::from_secs(1);

/// What to bake, and how.
pub(crate) struct Job<'a> {
    /// Gives the image, the version, the downloads, and the place in Proxmox.
    pub cluster: &'a Blueprint,
    /// For the builder VM, where there is no DHCP.
    pub address: Option<StaticAddress>,
    /// For each of making a builder VM, its bootstrap and its sealing.
    pub timeout: Duration,
    /// Is told each step on each host.
    pub progress: &'a (dyn Fn(&Host, &str) + Sync),
}

/// Why a host got no copy.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The host cannot take the builder VM, so nothing was made there.
    Refused(State),
    Proxmox(State),
    /// The guest has failed or hangs, and this is what it showed.
    Guest(State, Box<Report>),
    Cancelled,
}

impl From<proxmox::Error> for Failure {
    fn from(error: proxmox::Error) -> Self {
        Self::Proxmox(error.into())
    }
}

/// How the bake went on one host.
pub(crate) struct Outcome {
    pub host: Host,
    pub template: Result<VmRef, Failure>,
    /// Why the builder VM or its seed could not be removed.
    pub leftover: Option<State>,
}

pub(crate) struct Baker {
    datacenter: Arc<Datacenter>,
    /// Changes whenever the datacenter wakes any builder.
    wakes: watch::Receiver<()>,
}

impl Baker {
    pub fn new(credentials: Credentials) -> proxmox::Result<Self> {
        let (waker, wakes) = watch::channel(());
        let datacenters = Datacenters::new(Environment {
            clock: Box::new(Timestamp::now),
            entropy: Box::new(rand::random),
            connect: Box::new(Client::connect),
            wake: Box::new(move |_| waker.send_replace(())),
            calls_per_host: 2,
            creates_per_host: 1,
        });
        Ok(Self { datacenter: datacenters.open(credentials)?, wakes })
    }

    /// Where the template of `cluster` is, and where it is missing. This only reads.
    pub async fn plan(&self, cluster: &Blueprint) -> Result<Plan, State> {
        let snapshot = self.datacenter.inventory_within(Duration::ZERO).await?;
        snapshot.inventory.check_quorum()?;
        let catalog = Catalog::of_templates(&self.datacenter.client, &snapshot.inventory, None).await?;
        let name = cluster.baked_name();
        let copies = catalog.copies_of(&name)?;
        let facts = self.datacenter.storage_facts().await?;
        plan::check_clone_right(cluster, &facts)?;
        Plan::new(name, cluster, &copies, &snapshot.inventory, &facts)
    }

    /// Bakes on each host of the `plan`. The first failure stops the others, as `cancel` does. Either way every
    /// builder VM is removed before this returns.
    pub async fn bake(&self, job: &Job<'_>, plan: &Plan, cancel: &CancellationToken) -> Vec<Outcome> {
        let cancel = &cancel.child_token();
        let bake_on = |host| async move {
            let outcome = Builder::new(self, job, &plan.name, host, cancel).run().await;
            if matches!(outcome.template, Err(Failure::Proxmox(_) | Failure::Guest(..))) {
                cancel.cancel();
            }
            outcome
        };
        // One static address serves one VM at a time.
        let at_once = NonZeroUsize::new(plan.hosts.len()).filter(|_| job.address.is_none());
        let outcomes: Vec<_> =
            stream::iter(&plan.hosts).map(bake_on).buffered(at_once.map_or(1, Into::into)).collect().await;
        let made: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.template.as_ref().ok()).collect();
        cancel.run_until_cancelled(self.await_listing(&plan.name, &made)).await;
        outcomes
    }

    /// The controller finds templates in the inventory, and would call one that is not yet there missing.
    async fn await_listing(&self, name: &str, made: &[&VmRef]) {
        for _ in 0..LISTING_TRIES {
            let inventory = self.datacenter.client.inventory().await.unwrap_or_default();
            let is_listed = |at: &&VmRef| {
                let row = inventory.vms.get(&at.vmid);
                row.is_some_and(|row| row.is_template && row.name.as_deref() == Some(name))
            };
            if made.iter().all(is_listed) {
                return;
            }
            sleep(LISTING_EVERY).await;
        }
    }
}
