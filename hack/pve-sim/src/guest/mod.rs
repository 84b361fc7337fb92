//! What runs inside a VM.

mod cloud_init;
mod network;
mod qga;
mod replay;
mod script;
mod scripted;
mod seed;

use std::collections::BTreeMap;
use std::io::Read as _;
use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use serde_json::Value;

pub use cloud_init::KUBEADM_ERROR;
pub use qga::ExecResult;
pub use replay::Recording;
pub use script::{Agent, Exec, Joined, Outcome, Script};
pub(crate) use seed::Media;
pub use seed::Seed;

/// A guest lives as long as its VM, through any number of boots. Its methods may call the simulator.
pub trait Guest: Send + Sync {
    /// Must not block.
    fn power_on(&self, boot: &Boot);

    fn power_off(&self);

    /// Answers one request of the QEMU guest agent's protocol, `{"execute": .., "arguments": ..}`, with
    /// `{"return": ..}`, `{"error": ..}` or silence. The future is dropped when Proxmox would give up.
    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>>;

    /// The CD was swapped or ejected while the guest ran.
    fn media_changed(&self, _seed: Option<&Seed>) {}

    fn obeys_shutdown(&self) -> bool {
        true
    }
}

/// A VM at the moment that it is powered on.
#[derive(Clone, Debug, Default)]
pub struct Boot {
    pub vmid: u32,
    pub incarnation: u64,
    /// The incarnation of the VM or template that it is a clone of.
    pub cloned_from: Option<u64>,
    /// 1 for the first boot.
    pub number: u32,
    pub unix_time: i64,
    pub name: String,
    pub host: String,
    /// The SMBIOS UUID.
    pub uuid: String,
    /// In lower case, `net0` first.
    pub macs: Vec<String>,
    pub config: BTreeMap<String, String>,
    pub seed: Option<Seed>,
}

impl Boot {
    /// Unpacked if it is gzipped, and empty if there is none.
    pub fn user_data(&self) -> String {
        const LIMIT: u64 = 16 << 20;
        let Some(bytes) = self.seed.as_ref().and_then(|seed| seed.files.get("user-data")) else {
            return String::new();
        };
        let mut unpacked = Vec::new();
        let gzipped = bytes.starts_with(&[0x1f, 0x8b])
            && flate2::read::GzDecoder::new(&bytes[..]).take(LIMIT).read_to_end(&mut unpacked).is_ok();
        String::from_utf8_lossy(if gzipped { &unpacked } else { bytes }).into_owned()
    }

    fn seed_text(&self, name: &str) -> String {
        self.seed.as_ref().and_then(|seed| seed.text(name)).unwrap_or_default()
    }

    /// Null if the file is absent or does not parse.
    fn seed_yaml(&self, name: &str) -> Value {
        serde_saphyr::from_str(&self.seed_text(name)).unwrap_or_default()
    }
}

pub(crate) type Chooser = Arc<dyn Fn(&Boot) -> Arc<dyn Guest> + Send + Sync>;

/// A VM's guest, once it has one, and the socket of its agent.
#[derive(Default)]
pub(crate) struct Slot {
    guest: OnceLock<Arc<dyn Guest>>,
    pub socket: tokio::sync::Mutex<()>,
}

impl Slot {
    pub fn get(&self) -> Option<&Arc<dyn Guest>> {
        self.guest.get()
    }
}

/// Something that a guest has yet to be told.
pub(crate) enum Signal {
    On(Arc<Slot>, Box<Boot>, Media),
    Off(Arc<Slot>),
    Media(Arc<Slot>, Media),
    Discard(Arc<Slot>),
}

impl Signal {
    pub fn deliver(self, choose: &Chooser) {
        match self {
            Self::On(slot, mut boot, media) => {
                boot.seed = media.seed();
                slot.guest.get_or_init(|| choose(&boot)).power_on(&boot);
            }
            Self::Off(slot) => slot.get().into_iter().for_each(|guest| guest.power_off()),
            Self::Media(slot, media) => {
                slot.get().into_iter().for_each(|guest| guest.media_changed(media.seed().as_ref()));
            }
            Self::Discard(slot) => drop(slot),
        }
    }
}
