//! How long things take.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error as _};

macro_rules! timings {
    ($($(#[$doc:meta])* $name:ident = $realistic_ms:literal,)*) => {
        /// In a world file each is a number of seconds, and zero when left out.
        #[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
        #[serde(default, deny_unknown_fields)]
        pub struct Timings {
            $($(#[$doc])* #[serde(deserialize_with = "seconds")] pub $name: Duration,)*
        }

        impl Timings {
            /// Plausible for a small cluster. They are estimates, not measurements.
            pub fn realistic() -> Self {
                Self { $($name: Duration::from_millis($realistic_ms),)* }
            }
        }
    };
}

timings! {
    /// The network's share of every request. It occupies no worker.
    request = 10,
    clone = 30_000,
    linked_clone = 1_000,
    /// Of a VM whose disk is imported.
    create = 20_000,
    config = 100,
    resize = 500,
    move_disk = 20_000,
    /// Without a limit on its bandwidth.
    migrate = 15_000,
    start = 1_500,
    stop = 1_000,
    shutdown = 5_000,
    destroy = 2_000,
    upload = 300,
    download = 30_000,
    delete_volume = 200,
    /// How long allocating or freeing a volume holds the storage's lock.
    storage_lock = 200,
    /// The period of the samples behind `/cluster/resources`. Zero keeps them fresh.
    inventory = 10_000,
    /// How long a call to an agent that does not answer holds a worker.
    silent_agent = 3_000,
    auth_failure = 3_000,
    /// From a request to the HA manager until it acts, and between its rounds.
    ha = 10_000,
}

impl Timings {
    /// Nothing takes time: a task is over when its id is returned.
    pub fn instant() -> Self {
        Self::default()
    }
}

fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    const DAY: f64 = 86_400.0;
    match f64::deserialize(deserializer)? {
        seconds @ 0.0..=DAY => Ok(Duration::from_secs_f64(seconds)),
        other => Err(D::Error::custom(format!("{other} is not a number of seconds from 0 to {DAY}"))),
    }
}
