//! Names that release 0.1 made public and that have since changed. They keep working, and nothing in capve uses them.
//!
//! Each is hidden from the docs and also marked deprecated, which is what makes `cargo semver-checks` guard it.

use std::sync::LazyLock;

use super::Record;
use crate::datacenter::{Bridges, StorageFacts};
use crate::datacenter::{Datacenter, Reservation, Reservations};

/// What was directly in `vm`.
pub(super) mod paths {
    use std::sync::Arc;

    use crate::vm::{Goal, Outcome, Record, pass};
    pub use crate::{
        datacenter::{
            Connector, Datacenter as Site, Datacenters as Sites, Environment, INVENTORY_PERIOD, Snapshot,
            Waker,
        },
        vm::{BootInputs as Supplies, PollState as Memory, RecordStore as Keeper},
    };

    pub mod desired {
        pub use crate::vm::spec::desired::{
            BootInputs as Supplies, Desired, Goal, HostRules, Identity, Node,
        };
    }

    pub mod hardware {
        pub use crate::vm::record::attached_seed;
        pub use crate::vm::spec::{
            hardware::{DataDisk, Hardware, first_changes, for_import, mapped_devices, retagged},
            seed_drive::seed_drive,
        };
    }

    pub mod journal {
        pub use crate::vm::pass::telemetry::name_vm;
    }

    pub mod ledger {
        pub use crate::datacenter::{Reservation as Claim, Reservations as Ledger};
    }

    pub mod network {
        pub use crate::vm::spec::network::{Network, StaticAddress as Lease, address, macs};
    }

    pub mod source {
        pub use crate::vm::spec::source::{Image, Selector, Source, copy_for};
    }

    pub mod storage {
        pub use crate::vm::placement::storage::Purpose;
        use crate::{
            api::State,
            proxmox::{Host, Inventory, StorageRow},
            vm::{placement::storage::Storages, released::NOTHING_KNOWN},
        };

        pub fn choose<'a>(
            inventory: &'a Inventory,
            host: &Host,
            purpose: Purpose,
            named: Option<&str>,
        ) -> Result<&'a StorageRow, State> {
            Storages { inventory, facts: &NOTHING_KNOWN.0, host }.choose(purpose, named)
        }
    }

    pub mod time {
        pub use crate::{
            remediation::{LONGEST_PAUSE, RUN, replacement_pause},
            time::{after, back_off, between},
        };
    }

    pub struct Pass<'a> {
        pub site: &'a Arc<Site>,
        pub goal: Goal<'a>,
        pub record: &'a mut Record,
        pub memory: &'a mut Memory,
    }

    impl Pass<'_> {
        pub async fn run<K: Keeper>(self, keeper: &mut K) -> Result<Outcome, K::Error> {
            let Self { site, goal, record, memory } = self;
            pass::Pass { datacenter: site, goal, record, poll_state: memory }.run(keeper).await
        }
    }
}

/// The released functions go by the inventory alone.
static NOTHING_KNOWN: LazyLock<(StorageFacts, Bridges)> = LazyLock::new(Default::default);

/// What was in `vm::placement`.
pub(super) mod placement {
    use super::NOTHING_KNOWN;
    use crate::{
        api::State,
        datacenter::{Devices, Reservations, Vm},
        proxmox::{Host, Inventory, Vmid},
        vm::{
            Desired,
            placement::{Placement, Resources, choose_host, choose_vmid},
        },
    };

    #[derive(Clone, Copy)]
    pub struct Survey<'a> {
        pub inventory: &'a Inventory,
        pub templates: &'a [Vm],
        pub devices: &'a Devices,
        pub ledger: &'a Reservations,
    }

    fn resources(Survey { inventory, templates, devices, ledger }: Survey<'_>) -> Resources<'_> {
        let (storage_facts, bridges) = &*NOTHING_KNOWN;
        Resources { inventory, templates, devices, reservations: ledger, storage_facts, bridges }
    }

    pub fn place(desired: &Desired, survey: Survey<'_>, failed: &[Host]) -> Result<Placement, State> {
        choose_host(desired, resources(survey), failed)
    }

    pub fn pick_vmid(desired: &Desired, survey: Survey<'_>, entropy: u64) -> Result<Vmid, State> {
        choose_vmid(desired, resources(survey), entropy)
    }
}

impl Reservations {
    #[doc(hidden)]
    #[deprecated]
    pub fn enter(&mut self, record: &Record) {
        self.forget(&record.owner);
        self.set(&record.owner, record.reservation());
    }

    #[doc(hidden)]
    #[deprecated]
    pub fn enter_if_unknown(&mut self, record: &Record) {
        if let Some(reservation) = record.reservation() {
            self.set_if_unknown(&record.owner, reservation);
        }
    }

    #[doc(hidden)]
    #[deprecated]
    pub fn claims(&self) -> impl Iterator<Item = &Reservation> {
        self.iter()
    }

    #[doc(hidden)]
    #[deprecated]
    pub fn claim_of(&self, owner: &str) -> Option<&Reservation> {
        self.get(owner)
    }
}

impl Datacenter {
    #[doc(hidden)]
    #[deprecated]
    pub fn survey(&self, cluster: String, records: impl FnOnce() -> Vec<Record>) {
        let held = |record: Record| Some((record.owner.clone(), record.reservation()?));
        self.load_cluster(cluster, || records().into_iter().filter_map(held).collect());
    }
}
