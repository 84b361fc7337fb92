use super::{booted::finished, *};
use crate::vm::record::{Departure, FailedMigration, Pin, Progress};

/// A machine that has come up on pve1, which is drained.
fn drained() -> Scene {
    let mut scene = finished();
    let maintenance = json!({"maintenance": [{"host": "pve1", "drain": true}]});
    scene.desired.hosts = fixtures::desired(json!({}), maintenance).hosts;
    scene
}

fn depart(scene: &mut Scene, progress: Progress) {
    scene.boot().departure = Some(Departure { from: "pve1".into(), progress, failed: None });
}

fn pin(scene: &mut Scene) {
    scene.see_ours(&[("hostpci0", "mapping=gpu")]);
    scene.boot().pins = vec![Pin::Device("hostpci0".into())];
}

fn another_leaves(scene: &mut Scene, host: &str, group: &str, progress: Progress) {
    let mut other = Scene::booted();
    depart(&mut other, progress);
    (other.attempt().at, other.attempt().share.group) = (at(host, 200), group.into());
    scene.reservations.set("ns/other", other.record.reservation());
}

fn migrating(sent_at: Option<u64>) -> Progress {
    Progress::Migrating { to: "pve2".into(), sent_at: sent_at.map(time) }
}

#[test]
fn a_machine_takes_its_turn_and_then_migrates_or_is_replaced() {
    check(
        drained,
        &[
            ("nothing pins it", |_| (), r#"note *{"migrating":{"sentAt":null,"to":"pve2"}}*"#),
            ("it has the turn", |s| depart(s, migrating(None)), "call migrate*"),
            ("a device pins it", pin, r#"note *{"replacing":*"why":"hostpci0 is a device of its host"}*"#),
            (
                "nothing would replace it",
                |s| {
                    pin(s);
                    s.desired.identity.irreplaceable = Some("it has no owner");
                },
                r#"note *{"blocked":"hostpci0 is a device of its host; it has no owner"}*"#,
            ),
            (
                "a sibling is being replaced",
                |s| {
                    another_leaves(
                        s,
                        "pve3",
                        "workers",
                        Progress::Replacing { why: String::new(), since: time(0) },
                    )
                },
                r#"note *{"waiting":"*200* to leave first"}*"#,
            ),
            (
                "its host is sending another",
                |s| another_leaves(s, "pve1", "db", migrating(None)),
                "note *waiting*",
            ),
            (
                "another host is sending a stranger",
                |s| another_leaves(s, "pve3", "db", migrating(None)),
                "note *migrating*",
            ),
            (
                "it has the host's CPU, and only pve3 has the same",
                |s| {
                    s.see_ours(&[("cpu", "host")]);
                    let models = [("pve1", "a"), ("pve2", "b"), ("pve3", "a")];
                    s.observed.cpu_models =
                        Some(models.map(|(host, model)| (host.into(), model.into())).into());
                },
                r#"note *"to":"pve3"*"#,
            ),
            (
                "the host is uncordoned during a replacement",
                |s| {
                    depart(s, Progress::Replacing { why: String::new(), since: time(0) });
                    s.desired.hosts = Default::default();
                },
                "note /vm/boot/departure=null",
            ),
        ],
    );
}

#[test]
fn a_migration_that_does_not_happen_is_a_failure_and_is_tried_again_after_a_pause() {
    let sent = || {
        let mut scene = drained();
        depart(&mut scene, migrating(Some(0)));
        scene
    };
    fn later(scene: &mut Scene, seconds: u64) {
        scene.seconds = seconds;
        scene.observed.migration_error = Some(Some(error(ErrorKind::Other)));
    }
    fn failed_at_zero(scene: &mut Scene) {
        let failed =
            Some(FailedMigration { count: 1, at: time(0), to: "pve2".into(), message: String::new() });
        scene.boot().departure = Some(Departure { from: "pve1".into(), progress: Progress::Failed, failed });
    }
    check(
        sent,
        &[
            ("HA may not have got to it", |s| later(s, 89), "idle Some(3s)"),
            ("it is overdue", |s| later(s, 90), r#"note *"message":"oops"*progress="failed""#),
            ("it has just failed", failed_at_zero, "idle Some(30s)"),
            (
                "the pause is over",
                |s| {
                    failed_at_zero(s);
                    s.seconds = 30;
                },
                r#"note *"to":"pve3"*"#,
            ),
        ],
    );
}
