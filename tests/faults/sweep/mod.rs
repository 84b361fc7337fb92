//! Random schedules of faults. A schedule depends on its seed alone.

mod deeds;
mod dice;
mod scene;
mod weather;

use std::{
    env,
    num::NonZero,
    ops::Range,
    process,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use parking_lot::Mutex;
use strum::VariantArray;

use self::{deeds::Deed, dice::Dice};
use crate::rig::{Rig, secs, trial};

const QUICK: u64 = 30;
const FULL: u64 = 10_000;

/// Runs a schedule, and gives what `look` sees at its end.
fn schedule<T>(seed: u64, look: impl FnOnce(&Rig) -> T) -> Result<T, String> {
    let dice = &Dice::new(seed);
    trial(scene::world(seed, dice), async |rig| {
        rig.add_cluster("c", scene::cluster(dice));
        rig.add_control_plane("c", "m0", scene::machine(dice));
        if dice.percent(50) {
            rig.add_machine("c", "m1", scene::machine(dice));
        }
        if dice.percent(35) {
            rig.add_pool("c", "p", dice.roll(1..=2), scene::machine(dice));
        }
        storm(rig, dice).await;
        // Otherwise the deletion finds the machines in whatever state the storm has left them in.
        if dice.percent(65) {
            weather::end(rig);
            rig.attended(rig.settle()).await;
        }
        rig.delete_cluster("c");
        storm(rig, dice).await;
        weather::end(rig);
        rig.attended(rig.assert_nothing_is_left()).await;
        look(rig)
    })
}

async fn storm(rig: &Rig, dice: &Dice) {
    weather::begin(rig, dice);
    let pace = secs(dice.pick([4, 20, 90]));
    for _ in 0..dice.roll(2..=10) {
        rig.run_for(dice.up_to(pace)).await;
        dice.any(Deed::VARIANTS).unwrap().commit(rig, dice).await;
    }
    rig.run_for(dice.up_to(secs(90))).await;
}

/// The seeds that end in a violation, in order, each with its account.
fn violations(seeds: Range<u64>) -> Vec<(u64, String)> {
    let (next, found) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| seeds.contains(seed)) {
                    if let Err(why) = schedule(seed, |_| ()) {
                        found.lock().push((seed, why));
                    }
                }
            });
        }
    });
    let mut found = found.into_inner();
    found.sort();
    found
}

/// Says whether there was no violation.
fn sweep(seeds: Range<u64>) -> bool {
    let found = violations(seeds.clone());
    for (seed, why) in &found {
        println!("seed {seed}: {}", why.lines().next().unwrap_or_default());
    }
    if let Some((seed, _)) = found.first() {
        println!("To see one, with its timeline: SEED={seed} cargo test --test faults quick_sweep");
    }
    println!("{} schedules, {} violations", seeds.count(), found.len());
    found.is_empty()
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok().filter(|text| !text.trim().is_empty())?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} must be a whole number, and is {text:?}")))
}

#[test]
fn quick_sweep() {
    match setting("SEED") {
        Some(seed) => schedule(seed, |_| ()).unwrap_or_else(|why| panic!("seed {seed}: {why}")),
        None => assert!(sweep(0..QUICK)),
    }
}

#[test]
fn schedules_with_rare_coincidences() {
    let seeds = [
        579,   // A host that is cut off calls a VMID free.
        6448,  // A migration fails and leaves its lock,
        19784, // and does so after its task's name was lost.
        7046,  // A pool's member that its caches never showed.
        7795,  // A late write to a firewall.
        16617, // A lock that is lifted late.
        17363, // HA's error state.
    ];
    for seed in seeds {
        schedule(seed, |_| ()).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
}

#[test]
#[ignore = "takes minutes; `make test-faults` runs it"]
fn full_sweep() {
    let first = setting("FIRST_SEED").unwrap_or(0);
    let is_clean = sweep(first..first.saturating_add(setting("SCHEDULES").unwrap_or(FULL)));
    // So that the count is the last line, and not the test harness's own.
    process::exit(i32::from(!is_clean));
}

#[test]
fn a_seed_replays_exactly() {
    let timelines = [1, 1, 2, 2, 3, 3].map(|seed| schedule(seed, Rig::timeline).unwrap());
    for pair in timelines.chunks(2) {
        assert_eq!(pair[0], pair[1]);
    }
    assert_ne!(timelines[0], timelines[2]);
}
