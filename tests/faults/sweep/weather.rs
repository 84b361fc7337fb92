//! Faults that strike any request or guest with some chance, for as long as a storm lasts.

use pve_sim::{Agent, Call, Fault, Outcome, Script};

use super::{deeds::rival_takes, dice::Dice, scene::HOSTS};
use crate::rig::{Mishap, Rig, secs};

pub fn begin(rig: &Rig, dice: &Dice) {
    rig.stop_intercepting();
    rig.sim.clear_faults();
    // Each kind is absent from some storms, so that the others get further.
    let [wire, proxmox, rival, guests] =
        [[0, 3, 12], [0, 8, 25], [0, 0, 40], [0, 0, 40]].map(|chances| dice.pick(chances));
    rig.set_cache_lag(dice.up_to(secs(dice.pick([0, 1, 10]))));

    let die = dice.clone();
    rig.intercept(move |sent| {
        die.percent(if sent.is_write() { wire } else { wire / 3 }).then(|| mishap(&die))
    });

    let (die, world) = (dice.clone(), rig.clone());
    rig.sim.inject_with(move |call| {
        if let Some(vmid) = vmid_wanted(call).filter(|_| die.percent(rival)) {
            rival_takes(&world, vmid, die.pick(HOSTS), &die);
        }
        die.percent(if call.is_write() { proxmox } else { proxmox / 8 }).then(|| fault(&die))
    });

    let die = dice.clone();
    rig.set_guests(move |_| {
        let script = if die.percent(guests) { troubled_guest(&die) } else { Script::default() };
        script.delays(die.up_to(secs(20)), die.up_to(secs(20)))
    });
}

pub fn end(rig: &Rig) {
    rig.note("the faults stop".into());
    rig.stop_intercepting();
    rig.sim.clear_faults();
    rig.set_guests(|_| Script::default());
}

fn vmid_wanted(call: &Call) -> Option<u32> {
    call.param("newid").or(call.param("vmid")).filter(|_| call.is_write())?.parse().ok()
}

fn mishap(dice: &Dice) -> Mishap {
    // Two hops of Proxmox's forwarding end within a minute.
    let time = dice.up_to(secs(55));
    dice.pick([
        Mishap::Crash,
        Mishap::Crash,
        Mishap::LoseReply,
        Mishap::ActLate(time),
        Mishap::Delay(time),
        Mishap::Unreachable,
        Mishap::Stale(time),
    ])
}

fn fault(dice: &Dice) -> Fault {
    dice.pick([
        Fault::LoseReply,
        Fault::refuse(500, "can't lock file '/var/lock/qemu-server/lock.conf' - got timeout"),
        Fault::refuse(500, "Input/output error"),
        Fault::refuse(595, "No route to host"),
        Fault::FailTask("No space left on device".into()),
        Fault::FailTask("cfs-lock 'storage-shared' error: got lock request timeout".into()),
        Fault::KillTask,
    ])
}

fn troubled_guest(dice: &Dice) -> Script {
    let outcome =
        dice.pick([Outcome::KubeadmFails, Outcome::KubeadmFailureMasked, Outcome::Hangs, Outcome::Success]);
    let agent = dice.pick([Agent::Answers, Agent::Answers, Agent::Absent, Agent::Blocked]);
    let mut script = Script::new(outcome).agent(agent);
    script.ignores_shutdown = dice.percent(50);
    script
}
