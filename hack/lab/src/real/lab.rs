//! What a real-cluster scenario works with.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pve_sim::{Boot, Guest};
use tokio_util::task::AbortOnDropHandle;

use super::{Container, Network, Quirk};
use crate::sandbox::log_file;
use crate::{Kube, Lab, Scenario, Template};

/// The name of a scenario's one cluster.
pub const CLUSTER: &str = "lab";

/// keepalived, which takes kube-vip's place.
pub const KUBE_VIP_IMAGE: &str = "registry.lab.test/keepalived:lab";

/// What a failed scenario keeps of each guest.
const GUEST_STATE: &str = "set +e; exec 2>&1; ip -brief address; systemctl --failed; journalctl --no-pager
    tail -n 40 /var/log/pods/*/*/*.log; true";

/// A [`Lab`], to which it dereferences, whose VMs boot as containers.
pub struct RealLab {
    lab: Lab,
    endpoint: Ipv4Addr,
    guests: Arc<Mutex<Guests>>,
    started: Instant,
    _narrator: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Guests {
    by_name: BTreeMap<String, Weak<Container>>,
    by_incarnation: BTreeMap<u64, Weak<Container>>,
    for_next_worker: Option<Quirk>,
}

impl RealLab {
    pub async fn start(network: &Network, scenario: Scenario, namespace: &str) -> Result<Self> {
        // Cluster API still calls the endpoint of a scenario that failed, so no two scenarios share one.
        static NEXT_ENDPOINT: AtomicU8 = AtomicU8::new(10);
        let started = Instant::now();
        let lab = scenario.start(namespace).await?;

        let guests = Arc::<Mutex<Guests>>::default();
        let (cgroup, registry) = (network.cgroup.clone(), guests.clone());
        lab.pve.set_guests(move |boot: &Boot| {
            let mut guests = registry.lock();
            let is_worker = boot.name.contains("workers");
            let quirk = guests.for_next_worker.take_if(|_| is_worker);
            let template = boot.cloned_from.and_then(|source| guests.by_incarnation.get(&source)?.upgrade());
            let guest = Arc::new(Container::new(cgroup.clone(), quirk, template));
            guests.by_incarnation.insert(boot.incarnation, Arc::downgrade(&guest));
            guests.by_name.insert(boot.name.clone(), Arc::downgrade(&guest));
            guest as Arc<dyn Guest>
        });

        let narrator = AbortOnDropHandle::new(tokio::spawn(narrate(Kube::clone(&lab), started)));
        let endpoint = Network::address(NEXT_ENDPOINT.fetch_add(1, Ordering::Relaxed));
        Ok(Self { lab, endpoint, guests, started, _narrator: narrator })
    }

    /// The control plane's endpoint.
    pub fn endpoint(&self) -> SocketAddr {
        (self.endpoint, 6443).into()
    }

    /// The default template with the variables that suit this network.
    pub fn cluster_template(&self) -> Template<'_> {
        self.template(CLUSTER)
            .variable("CONTROL_PLANE_ENDPOINT_IP", self.endpoint)
            .variable("KUBE_VIP_IMAGE", KUBE_VIP_IMAGE)
    }

    /// Gives the next worker to be made an image with a quirk.
    pub fn give_next_worker(&self, quirk: Quirk) {
        self.guests.lock().for_next_worker = Some(quirk);
    }

    /// The guest of a VM or Node, by its name.
    pub fn guest(&self, name: &str) -> Result<Arc<Container>> {
        let guest = self.guests.lock().by_name.get(name).and_then(Weak::upgrade);
        guest.with_context(|| format!("there is no guest {name}"))
    }

    /// How many VMs have booted since the scenario began.
    pub fn guests_made(&self) -> usize {
        self.guests.lock().by_name.len()
    }

    /// Prints a step of the scenario.
    pub fn say(&self, news: &str) {
        say(self.started, news);
    }

    /// Keeps each guest's journal and Pod logs among the lab's logs, and says where.
    pub async fn save_guest_logs(&self) -> Result<()> {
        for vm in self.pve.created_vms().iter().filter(|vm| vm.running) {
            let name = vm.name().unwrap_or_default();
            let state = self.guest(name)?.shell(GUEST_STATE).await;
            let file = log_file(&format!("guest-{name}-journal"))?;
            fs::write(&file, state.unwrap_or_else(|error| format!("{error:#}")))?;
            eprintln!("--- {}", file.display());
        }
        Ok(())
    }
}

impl Deref for RealLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

/// The guests of a scenario that failed would take the processor from the next one.
impl Drop for RealLab {
    fn drop(&mut self) {
        self.controllers().iter().for_each(|controller| controller.kill());
        for vm in self.pve.created_vms() {
            let _already_gone = self.pve.remove_vm(vm.vmid);
        }
    }
}

fn say(started: Instant, news: &str) {
    println!("{:>5} s  {news}", started.elapsed().as_secs());
}

/// Prints each change in a PveMachine's reason.
async fn narrate(kube: Kube, started: Instant) {
    let mut reasons = BTreeMap::new();
    loop {
        for machine in kube.list("PveMachine").await.unwrap_or_default() {
            let reason = machine.condition("Ready").reason;
            if reasons.insert(machine.name().to_owned(), reason.clone()).unwrap_or_default() != reason {
                say(started, &format!("  {}: {reason}", machine.name()));
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
