//! A schedule's randomness.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// Clones share one sequence.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<StdRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        // The rig's own entropy comes from the plain seed.
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(!seed))))
    }

    pub fn roll(&self, range: RangeInclusive<u32>) -> u32 {
        self.0.lock().random_range(range)
    }

    pub fn percent(&self, chance: u32) -> bool {
        self.roll(1..=100) <= chance
    }

    pub fn any<T: Clone>(&self, choices: &[T]) -> Option<T> {
        let last = u32::try_from(choices.len()).unwrap().checked_sub(1)?;
        Some(choices[self.roll(0..=last) as usize].clone())
    }

    pub fn pick<T: Clone, const N: usize>(&self, choices: [T; N]) -> T {
        self.any(&choices).expect("there is a choice")
    }

    /// Short times are likelier, since that is where the races are.
    pub fn up_to(&self, most: Duration) -> Duration {
        most * self.roll(0..=1000) * self.roll(0..=1000) / 1_000_000
    }
}
