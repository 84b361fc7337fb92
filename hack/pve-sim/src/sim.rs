//! The simulator's handle, and the two ways in which it lets time pass.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt as _;
use parking_lot::{Mutex, MutexGuard, RwLock};

use crate::calls::CallLog;
use crate::faults::Faults;
use crate::guest::Chooser;
use crate::locks::Locks;
use crate::model::State;
use crate::tls::Authority;
use crate::{Boot, Error, Guest, Script, Timings, Version, World};

/// A simulated Proxmox cluster. Clones share it.
#[derive(Clone)]
pub struct Sim(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    version: Version,
    state: Mutex<State>,
    pub locks: Arc<Locks>,
    pub faults: Faults,
    pub calls: Mutex<CallLog>,
    chooser: RwLock<Chooser>,
    pub authority: OnceLock<Authority>,
}

impl Sim {
    pub fn new(world: World) -> Result<Self, Error> {
        Ok(Self(Arc::new(Shared {
            version: world.version,
            state: Mutex::new(State::new(world)?),
            locks: Arc::default(),
            faults: Faults::default(),
            calls: Mutex::default(),
            chooser: RwLock::new(Arc::new(|_| Script::default().guest())),
            authority: OnceLock::new(),
        })))
    }

    pub fn version(&self) -> Version {
        self.0.version
    }

    pub fn timings(&self) -> Timings {
        self.state().timings
    }

    /// Decides what runs in each VM. It is asked once, when the VM is first powered on.
    pub fn set_guests(&self, choose: impl Fn(&Boot) -> Arc<dyn Guest> + Send + Sync + 'static) {
        *self.0.chooser.write() = Arc::new(choose);
    }

    /// For work that reaches no guest.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    /// Changes the state, then tells the guests, whose code may call back and so runs unlocked.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        let signals = std::mem::take(&mut state.signals);
        drop(state);
        for signal in signals {
            let chooser = self.0.chooser.read().clone();
            signal.deliver(&chooser);
        }
        result
    }
}

/// Unlike `tokio::time::sleep`, this does not yield when there is nothing to wait for.
pub(crate) async fn pass(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}

/// Runs `work` at once, and as a tokio task from its first wait on. Dropping the result cancels nothing.
///
/// So work that takes no time costs no task, and is done when this returns.
pub(crate) fn detach<T, F>(work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: Future<Output = T> + Send + 'static,
{
    let mut work = Box::pin(work);
    let progress = match tokio::task::coop::unconstrained(work.as_mut()).now_or_never() {
        Some(result) => Ok(result),
        None => Err(tokio::spawn(work)),
    };
    async move {
        let task = match progress {
            Ok(result) => return result,
            Err(task) => task,
        };
        match task.await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and takes the caller with it.
            Err(_) => std::future::pending().await,
        }
    }
}
