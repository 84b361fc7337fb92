use super::*;
use crate::{
    api::{
        machine::BootstrapCheck,
        report::{Report, Verdict},
    },
    bootstrap::Judgement,
    vm::{Node, record::Presence},
};

const DEADLINE: u64 = 20 * 60;

/// The guest has just been asked, and this is the verdict on its answer.
fn reply(scene: &mut Scene, verdict: Verdict) {
    let judgement =
        Judgement { report: Report { verdict, ..Report::default() }, witness: Default::default() };
    scene.observed.guest_reply =
        Some(GuestReply { interfaces: None, judgement: Some(judgement), overdue: scene.seconds >= DEADLINE });
}

fn with_verdict(verdict: Verdict) -> Scene {
    let mut scene = Scene::booted();
    scene.boot().report = Some(Report { verdict, ..Report::default() });
    scene
}

/// A machine that has succeeded and has its seed without secrets.
pub(super) fn finished() -> Scene {
    let mut scene = with_verdict(Verdict::Succeeded);
    scene.desired.identity.node = Node::Joined;
    scene.attempt().seeds.current = Some(scene.seed(false));
    scene.see_ours(&[]);
    scene
}

#[test]
fn the_guest_is_asked_until_there_is_a_verdict() {
    let start = || {
        let mut scene = with_verdict(Verdict::Pending);
        (scene.pace.polled_at, scene.pace.heard) = (Some(time(0)), true);
        scene
    };
    check(
        start,
        &[
            ("just asked", |_| {}, "idle Some(2.7s)"),
            ("a moment later", |s| s.seconds = 3, "look Guest*Some(Glance), overdue: false*"),
            ("two minutes later", |s| s.seconds = 120, "look Guest*Some(Thorough), overdue: false*"),
            (
                "its Node has appeared",
                |s| s.desired.identity.node = Node::Joined,
                "look Guest*Some(Thorough)*",
            ),
            (
                "no verdict is wanted",
                |s| {
                    s.desired.check = BootstrapCheck::None;
                    s.seconds = 60;
                },
                "idle Some(1140s)",
            ),
            ("it has failed", |s| reply(s, Verdict::Failed), r#"note /vm/boot/report/verdict="Failed""#),
            (
                "a verdict needs a live read",
                |s| {
                    reply(s, Verdict::Failed);
                    s.observed.vm = None;
                },
                "look Vm*",
            ),
            (
                "a stranger's guest has failed",
                |s| {
                    reply(s, Verdict::Failed);
                    s.see_a_strangers();
                },
                r#"note *presence="Gone""#,
            ),
        ],
    );
}

#[test]
fn only_a_fresh_look_at_a_machine_without_a_node_times_it_out() {
    fn join_in_silence(scene: &mut Scene) {
        scene.desired.identity.node = Node::Joined;
        reply(scene, Verdict::Pending);
    }
    check(
        || Scene { seconds: DEADLINE, ..with_verdict(Verdict::Pending) },
        &[
            ("the clock alone", |_| {}, "look Guest*overdue: true*"),
            ("a fresh look", |s| reply(s, Verdict::Pending), "note /vm/boot/timedOut=true"),
            ("it has a Node", join_in_silence, "note /vm/boot/accepted=true"),
            (
                "the guest's word is required",
                |s| {
                    join_in_silence(s);
                    s.desired.check = BootstrapCheck::Required;
                },
                "note /vm/boot/timedOut=true",
            ),
            (
                "its host is down",
                |s| {
                    s.lose_host();
                    s.boot().seen = Presence::HostDown.into();
                },
                "idle None",
            ),
        ],
    );
}

#[test]
fn a_final_verdict_takes_the_secrets_off_proxmox() {
    fn upload_clean_seed(scene: &mut Scene) {
        let clean = scene.seed(false);
        scene.attempt().seeds.replace(Some(clean));
    }
    for verdict in [Verdict::Succeeded, Verdict::Failed] {
        check(
            || with_verdict(verdict),
            &[
                ("first", |_| {}, "call upload *-clean.iso*"),
                ("second", upload_clean_seed, "call edit *-clean.iso,media=cdrom*"),
                (
                    "third",
                    |s| {
                        upload_clean_seed(s);
                        s.see_ours(&[]);
                        s.see_seed_user(None);
                    },
                    "call delete_seed *-100-1.iso*",
                ),
                (
                    "someone has ejected the seed",
                    |s| s.see_ours(&[("ide2", "none,media=cdrom")]),
                    "note /vm/seeds/current=null /vm/seeds/litter=*",
                ),
            ],
        );
    }
}

#[test]
fn a_finished_machine_is_followed_and_never_made_again() {
    check(
        finished,
        &[
            ("the inventory agrees, so nothing is read", |s| s.observed = Observed::default(), "idle None"),
            (
                "no live read has proved the record yet",
                |s| (s.observed, s.pace) = Default::default(),
                "look Vm*",
            ),
            ("a later verdict is ignored", |s| reply(s, Verdict::Failed), "idle None"),
            (
                "the inventory disagrees",
                |s| {
                    s.inventory = Some(fixtures::inventory());
                    s.observed.vm = None;
                },
                "look Vm*",
            ),
            (
                "it was stopped",
                |s| s.observed.is_running = Some(false),
                r#"note /vm/boot/seen/presence="Stopped""#,
            ),
            ("it was removed", |s| s.see(Sighting::Free), r#"note *presence="Gone""#),
            ("its host is down", Scene::lose_host, r#"note *presence="HostDown""#),
            (
                "it was migrated",
                |s| s.see(Sighting::Vm(Vm { at: at("pve2", 100), ..s.our_vm(&[]) })),
                r#"note /vm/boot/formerHosts=["pve1"] /vm/host="pve2""#,
            ),
            (
                "a new tag joins a person's",
                |s| {
                    s.desired.tags = vec!["a".into()];
                    s.see_ours(&[("tags", "mine")]);
                },
                r#"call retag *"a;mine"*"#,
            ),
        ],
    );
}
