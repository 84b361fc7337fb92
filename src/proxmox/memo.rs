//! Answers that are kept for a moment, so that many who ask the same thing make one call.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::Instant};

type Slot<V> = Arc<Mutex<Option<(Instant, V)>>>;

pub(crate) struct Memo<K, V>(parking_lot::Mutex<HashMap<K, Slot<V>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(parking_lot::Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    /// The answer for `key` if it is younger than `max_age` allows for it, or else the one that `read` gives.
    pub async fn get(
        &self,
        key: K,
        max_age: impl FnOnce(&V) -> Duration,
        read: impl Future<Output = V>,
    ) -> V {
        let slot = self.0.lock().entry(key).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some((_, answer)) = slot.as_ref().filter(|(at, answer)| at.elapsed() < max_age(answer)) {
            return answer.clone();
        }
        let answer = read.await;
        *slot = Some((Instant::now(), answer.clone()));
        answer
    }

    pub fn forget(&self, key: &K) {
        self.0.lock().remove(key);
    }
}
