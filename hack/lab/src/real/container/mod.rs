//! A guest that is a system container: real systemd, cloud-init and guest agent, on the machine's own kernel.
//!
//! A boot has three steps. The lab starts a [`monitor`], which makes the namespaces. That starts [`init`] in
//! them, which arranges the mounts and becomes systemd.

mod disk;
mod init;
mod monitor;
mod power;

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use pve_sim::{Boot, Guest, Seed};
use serde_json::Value;

use self::disk::Disk;
pub(super) use self::init::init;
pub(super) use self::monitor::monitor;
use self::power::Running;
use super::cgroup::Cgroup;
use super::requirements::tool;
use crate::output;

/// One VM. Its disk lasts from boot to boot.
pub struct Container {
    orders: mpsc::Sender<Order>,
    running: Arc<Mutex<Option<Running>>>,
    disk: Arc<OnceLock<Disk>>,
}

/// A way in which a guest's image differs from the lab's.
#[derive(Clone, Copy)]
pub enum Quirk {
    /// It has one more file.
    File { path: &'static str, content: &'static str },
    /// The first NIC is called `ens18`, and is up with this address before cloud-init runs. So an initramfs
    /// leaves it that has used the network, and cloud-init then refuses to rename it.
    BusyNic { address: &'static str },
}

/// The simulator must not be kept waiting, so a thread for each guest carries these out in turn.
enum Order {
    PowerOn(Box<Boot>),
    PowerOff,
    Insert(Option<Seed>),
}

impl Container {
    /// A guest whose cgroups are below `parent`. A clone begins with the disk of its `template`.
    pub(super) fn new(parent: Cgroup, quirk: Option<Quirk>, template: Option<Arc<Self>>) -> Self {
        let (orders, inbox) = mpsc::channel();
        let guest = Self { orders, running: Arc::default(), disk: Arc::default() };
        let (state, slot) = (guest.running.clone(), guest.disk.clone());
        let live = move || {
            let disk = Disk::new(quirk)?;
            template.iter().filter_map(|it| it.disk.get()).try_for_each(|source| disk.copy_from(source))?;
            obey(&inbox, slot.get_or_init(|| disk), &parent, &state)
        };
        thread::spawn(move || live().inspect_err(|error| eprintln!("A guest broke down: {error:#}")));
        guest
    }

    /// The time since its power-on. The copying of a clone's disk comes before that, as it does in Proxmox.
    pub fn uptime(&self) -> Result<Duration> {
        self.running.lock().as_ref().map(|running| running.since.elapsed()).context("the guest is off")
    }

    /// What a shell script prints in the guest, as its root. It must succeed. No agent is needed.
    pub async fn shell(&self, script: &str) -> Result<String> {
        let init = self.running.lock().as_ref().map(|running| running.init).context("the guest is off")?;
        let mut nsenter = tool("nsenter");
        nsenter.args(["--all", "--target", &init.to_string(), "/bin/sh", "-ec", script]);
        output(nsenter).await.with_context(|| format!("running `{script}`"))
    }

    fn order(&self, order: Order) {
        // If the thread has ended, it has said why.
        let _ = self.orders.send(order);
    }
}

/// Ends when the VM is destroyed.
fn obey(
    inbox: &mpsc::Receiver<Order>,
    disk: &Disk,
    parent: &Cgroup,
    state: &Mutex<Option<Running>>,
) -> Result<()> {
    let power_off = || {
        let running = state.lock().take();
        running.map_or(Ok(()), |running| running.power_off(disk))
    };
    for order in inbox {
        match order {
            Order::PowerOn(boot) => {
                power_off()?;
                let running = Running::power_on(&boot, disk, parent).with_context(|| boot.name.clone())?;
                *state.lock() = Some(running);
            }
            Order::PowerOff => power_off()?,
            Order::Insert(seed) => disk.insert(seed.as_ref())?,
        }
    }
    power_off()
}

impl Guest for Container {
    fn power_on(&self, boot: &Boot) {
        self.order(Order::PowerOn(Box::new(boot.clone())));
    }

    fn power_off(&self) {
        self.order(Order::PowerOff);
    }

    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>> {
        let agent = self.running.lock().as_ref().map(|running| running.agent.clone());
        Box::pin(async move { agent?.call(request).await })
    }

    fn media_changed(&self, seed: Option<&Seed>) {
        self.order(Order::Insert(seed.cloned()));
    }
}
