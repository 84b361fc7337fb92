//! The frame around every end-to-end test.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use futures::FutureExt;
use pve_sim::{Version, World};
use tokio::runtime::Runtime;

use crate::{Lab, Plane, Proxmox};

/// Shared servers outlive the test that started them, and so must the runtime that holds their connections.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("threads can be started"));

/// A scenario on Proxmox 9 in the shared management cluster, with one controller.
pub fn scenario() -> Scenario {
    Scenario { world: World::homelab(Version::V9), management: Management::Shared, controller: true }
}

#[must_use = "nothing happens until `run` is called"]
pub struct Scenario {
    world: World,
    management: Management,
    controller: bool,
}

enum Management {
    Shared,
    Given(Arc<Plane>),
    Own,
    OwnWithoutManagers,
}

impl Scenario {
    pub fn proxmox(self, version: Version) -> Self {
        self.world(World::homelab(version))
    }

    pub fn world(self, world: World) -> Self {
        Self { world, ..self }
    }

    /// A management cluster of its own, in which controllers watch every namespace as an installed one does.
    pub fn own_plane(self) -> Self {
        Self { management: Management::Own, ..self }
    }

    /// The same without Cluster API's managers.
    pub fn own_plane_without_managers(self) -> Self {
        Self { management: Management::OwnWithoutManagers, ..self }
    }

    /// A namespace in a management cluster that the caller has started.
    pub fn in_plane(self, plane: &Arc<Plane>) -> Self {
        Self { management: Management::Given(plane.clone()), ..self }
    }

    /// Leaves it to the scenario to start controllers.
    pub fn without_controller(self) -> Self {
        Self { controller: false, ..self }
    }

    /// Sets the lab up, for programs that are not tests.
    pub async fn start(self, namespace: &str) -> Result<Lab> {
        let alone = matches!(self.management, Management::Own | Management::OwnWithoutManagers);
        let plane = match self.management {
            Management::Given(plane) => plane,
            Management::Shared => Plane::shared().await?,
            Management::Own => Plane::start().await?,
            Management::OwnWithoutManagers => Plane::start_without_managers().await?,
        };
        let pve = Arc::new(Proxmox::start(self.world).await?);
        let lab = Lab::new(plane, pve, namespace, alone).await?;
        if self.controller {
            lab.start_controller(&[]).await?;
        }
        Ok(lab)
    }

    /// Runs a test. Afterwards its clusters must delete without a trace, its requests must fit Proxmox's schema,
    /// and its controllers must have behaved. Any failure prints the state of the lab.
    pub fn run(self, test: impl AsyncFnOnce(&Lab) -> Result<()>) {
        let namespace = namespace_for_this_test();
        RUNTIME.block_on(async {
            let lab = self.start(&namespace).await.unwrap_or_else(|error| panic!("no lab: {error:#}"));
            let whole = async {
                test(&lab).await?;
                lab.delete_clusters().await?;
                lab.ensure_well_behaved()
            };
            let outcome = AssertUnwindSafe(whole).catch_unwind().await;
            if !matches!(outcome, Ok(Ok(()))) {
                eprintln!("{}", lab.report().await);
            }
            outcome.unwrap_or_else(|panic| resume_unwind(panic)).unwrap_or_else(|error| panic!("{error:#}"));
        });
    }
}

/// Rust names a test's thread after the test, which makes logs easy to find.
fn namespace_for_this_test() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("test").to_lowercase().replace("::", "-").replace('_', "-");
    format!("{test:.40}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
