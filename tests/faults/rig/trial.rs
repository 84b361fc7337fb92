//! Many runs in one test, each on a runtime and a clock of its own.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::Ordering::Relaxed,
};

use pve_sim::World;
use tokio::runtime::Builder;

use super::Rig;

/// What `story` gives, or why it failed: one line, and then the rig's account.
pub fn trial<T>(world: World, story: impl AsyncFnOnce(&Rig) -> T) -> Result<T, String> {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _context = runtime.enter();
    let rig = Rig::new(world);
    rig.is_trial.store(true, Relaxed);
    let result = catch_unwind(AssertUnwindSafe(|| runtime.block_on(story(&rig)))).map_err(|panic| {
        let why = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        format!("{}\n\n{}", why.unwrap_or("a panic"), rig.dump())
    });
    // All of these may hold the rig, which holds them.
    rig.crash();
    rig.stop_intercepting();
    rig.sim.clear_faults();
    result
}
