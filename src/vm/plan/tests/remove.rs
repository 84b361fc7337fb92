use super::*;

const GONE: &str = "note /vm/destroyed=true";
const LET_GO: &str = "note /vm=null";

#[test]
fn a_running_vm_is_shut_down_then_stopped() {
    fn shut_down(scene: &mut Scene, seconds_ago: u64) {
        (scene.attempt().shutdown_at, scene.seconds) = (Some(time(0)), seconds_ago);
    }
    check(
        || Scene { is_deleted: true, ..Scene::booted() },
        &[
            ("it runs", |_| {}, "call shutdown *"),
            ("within the grace", |s| shut_down(s, 59), "rest Deleting*shutting the VM down"),
            ("after the grace", |s| shut_down(s, 60), "call stop *"),
            ("it never booted", |s| s.attempt().boot = None, "call stop *"),
            (
                "stops have no effect",
                |s| {
                    shut_down(s, 300);
                    s.attempt().stopped_at = Some(time(290));
                },
                "rest VMDeleteFailed*ha-manager*",
            ),
            ("it is off", |s| s.observed.is_running = Some(false), "call destroy *strays: false*"),
        ],
    );
}

#[test]
fn only_our_vm_is_destroyed_and_only_proof_lets_it_go() {
    check(
        || Scene { is_deleted: true, ..Scene::at(Stage::Made) },
        &[
            ("not read yet", |s| s.observed.vm = None, "look Vm*"),
            ("ours", |_| {}, "call destroy *"),
            (
                "ours, with disks that the config may not name",
                |s| s.attempt().stray_disks = true,
                "call destroy *strays: true*",
            ),
            ("locked", |s| s.see_ours(&[("lock", "backup")]), "rest VMLocked*qm unlock 100*"),
            ("protected", |s| s.see_ours(&[("protection", "1")]), r#"call edit *"protection": "0"*"#),
            ("gone", |s| s.see(Sighting::Free), GONE),
            ("noted as gone", |s| s.attempt().destroyed = true, LET_GO),
            ("a stranger's", Scene::see_a_strangers, GONE),
            ("made a template by a person", |s| s.see_ours(&[("template", "1")]), GONE),
            (
                "hidden from the token",
                |s| s.see(Sighting::Hidden(error(ErrorKind::Forbidden))),
                "rest PermissionDenied*",
            ),
            ("on a dead host", Scene::lose_host, "rest HostUnreachable*"),
            (
                "gone, but a lost request may yet arrive",
                |s| {
                    s.see(Sighting::Free);
                    s.attempt().doubt_until = Some(time(60));
                },
                "rest Deleting*answer was lost",
            ),
            ("nothing is left", |s| s.record.vm = None, "released"),
        ],
    );
}

#[test]
fn a_seed_that_is_left_is_deleted_unless_another_vm_has_it() {
    let start = || {
        let mut scene = Scene { is_deleted: true, ..Scene::at(Stage::Made) };
        scene.attempt().destroyed = true;
        scene.attempt().seeds.litter = vec![scene.seed(true)];
        scene
    };
    check(
        start,
        &[
            ("not searched yet", |_| {}, "look SeedUser*"),
            ("no VM has it", |s| s.see_seed_user(None), "call delete_seed *"),
            ("a copy has it", |s| s.see_seed_user(Some(at("pve2", 500))), "note /vm/seeds=null"),
        ],
    );
}

#[test]
fn an_attempt_that_was_given_up_is_cleared_away() {
    let start = || {
        let mut scene = Scene::at(Stage::StartRequested);
        scene.attempt().discard = Some(Discard::Failed("oops".into()));
        scene
    };
    fn destroy(scene: &mut Scene) {
        (scene.attempt().destroyed, scene.attempt().seeds.current) = (true, None);
    }
    check(
        start,
        &[
            ("its VM is off", |_| {}, "call destroy *"),
            (
                "someone has started its VM",
                |s| s.observed.is_running = Some(true),
                "note /vm/boot=* /vm/discard=null*",
            ),
            (
                "the failure is counted",
                destroy,
                r#"note /failures=*"count":1,"hosts":["pve1"],"message":"oops"} /vm=null"#,
            ),
            (
                "a taken VMID is no failure",
                |s| {
                    destroy(s);
                    s.attempt().discard = Some(Discard::VmidTaken);
                },
                LET_GO,
            ),
        ],
    );
}
