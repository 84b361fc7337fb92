//! Faults that strike any request or guest with some chance, for as long as a storm lasts.

use capve::api::{PveMachine, RECORD_ANNOTATION};
use pve_sim::{Agent, Call, Fault, Outcome, Script};
use serde_json::json;

use super::{
    deeds::rival_takes,
    dice::Dice,
    scene::{HOSTS, VMIDS},
};
use crate::rig::{Meta, Mishap, Rig, Side, merged, secs};

pub fn begin(rig: &Rig, dice: &Dice) {
    rig.stop_intercepting();
    rig.sim.clear_faults();
    // Each kind is absent from some storms, so that the others get further.
    let [wire, proxmox, rival, guests] =
        [[0, 3, 12], [0, 8, 25], [0, 0, 40], [0, 0, 40]].map(|chances| dice.pick(chances));
    let [proxy, quorum, edits] = [[0, 0, 10], [0, 0, 6], [0, 0, 8]].map(|chances| dice.pick(chances));
    rig.set_cache_lag(dice.up_to(secs(dice.pick([0, 1, 10]))));

    // In some storms Proxmox is overloaded, and every reply is slow.
    let slowness = dice.percent(15).then(|| dice.up_to(secs(4)));
    let die = dice.clone();
    rig.intercept(move |sent| {
        let struck = die.percent(if sent.is_write() { wire } else { wire / 3 }).then(|| mishap(&die));
        struck.or(slowness.filter(|_| sent.side == Side::Proxmox).map(Mishap::Delay))
    });

    let (die, world) = (dice.clone(), rig.clone());
    rig.sim.inject_with(move |call| {
        if let Some(vmid) = vmid_wanted(call).filter(|_| die.percent(rival)) {
            rival_takes(&world, vmid, die.pick(HOSTS), &die);
        }
        if call.is_write() && die.percent(quorum) {
            lose_quorum(&world, &die);
        }
        if call.is_write() && die.percent(edits) {
            edit_a_record(&world, &die);
        }
        if die.percent(if call.is_write() { proxy } else { proxy / 3 }) {
            return Some(reverse_proxy(&die));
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

fn reverse_proxy(dice: &Dice) -> Fault {
    dice.pick([
        Fault::RateLimit(dice.up_to(secs(60))),
        Fault::ProxyPage { status: dice.pick([403, 404, 429]), forwarded: false },
        Fault::ProxyPage { status: dice.pick([200, 500, 503, 524]), forwarded: dice.percent(50) },
    ])
}

/// One host is cut off from the others, or none has quorum. It strikes as a call is under way.
fn lose_quorum(rig: &Rig, dice: &Dice) {
    let host = Some(dice.pick(HOSTS)).filter(|_| dice.percent(70));
    rig.note(format!("quorum is lost on {}", host.unwrap_or("every host")));
    match host {
        Some(host) => rig.sim.cut_off(host).unwrap(),
        None => rig.sim.set_quorum(false),
    }
    rig.mend_after(dice.up_to(secs(120)), |rig| {
        rig.sim.mend_network();
        rig.sim.set_quorum(true);
    });
}

/// Someone falsifies what a machine's record says of its VM, or makes a copy with an edited record and deletes that.
fn edit_a_record(rig: &Rig, dice: &Dice) -> Option<()> {
    let machine = dice.any(&rig.kube.all_json::<PveMachine>())?.id();
    let mut record = json!(rig.record(&machine).filter(|record| record.vm.is_some())?);
    if record["vm"]["boot"].is_object() && dice.percent(30) {
        let presence = dice.pick(["Running", "Stopped", "HostDown", "Halted"]);
        record["vm"]["boot"]["seen"] = json!({"presence": presence, "name": "edited"});
        rig.note(format!("the record of {machine} is edited to say {presence}"));
        let annotations = json!({RECORD_ANNOTATION: record.to_string()});
        rig.kube.patch::<PveMachine>(&machine, json!({"metadata": {"annotations": annotations}}));
        // A change to the record wakes no one, and is put right by the manager's periodic resync.
        rig.mend_after(secs(20), Rig::resync);
        return Some(());
    }
    let edit = dice.pick([
        json!({}),
        json!({"destroyed": true}),
        json!({"vmid": dice.roll(VMIDS)}),
        json!({"stage": "Placed", "host": dice.pick(HOSTS)}),
    ]);
    let copy = format!("copy{}", rig.kube.version());
    rig.note(format!("{machine} is copied to {copy}, with {edit}"));
    rig.copy_machine(&machine, &copy, |record| record["vm"] = merged(record["vm"].take(), &edit))?;
    rig.mend_after(dice.up_to(secs(30)), move |rig| rig.kube.delete::<PveMachine>(&copy));
    Some(())
}

fn troubled_guest(dice: &Dice) -> Script {
    let outcome =
        dice.pick([Outcome::KubeadmFails, Outcome::KubeadmFailureMasked, Outcome::Hangs, Outcome::Success]);
    let agent = dice.pick([Agent::Answers, Agent::Answers, Agent::Absent, Agent::Blocked]);
    let mut script = Script::new(outcome).agent(agent);
    script.ignores_shutdown = dice.percent(50);
    script
}
