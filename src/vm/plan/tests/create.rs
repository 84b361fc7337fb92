use super::*;
use crate::vm::record::Failures;

fn fail_on_pve1(scene: &mut Scene) {
    scene.record.failures =
        Some(Failures { count: 1, at: time(0), message: "oops".into(), hosts: vec!["pve1".into()] });
}

fn list_namesake(scene: &mut Scene, vm: Vm) {
    scene.list(VmRow { name: Some("m".into()), ..fixtures::running("pve1", 100, 4) });
    scene.observed.suspects = Some(vec![vm]);
}

#[test]
fn a_new_machine_is_placed() {
    check(
        Scene::new,
        &[
            ("nothing read yet", |s| s.inventory = None, "look Inventory"),
            ("all is there", |_| {}, r#"note /vm={"host":"pve1",*"vmid":1007}"#),
            (
                "no bootstrap data",
                |s| s.inputs.data = Err(Reason::WaitingForBootstrapData.into()),
                "rest WaitingForBootstrapData*",
            ),
            (
                "no address",
                |s| s.inputs.leases = Err(Reason::WaitingForAddress.into()),
                "rest WaitingForAddress*",
            ),
            ("no room", |s| s.spec(json!({ "memory": { "size": "65Gi" } })), "rest WaitingForCapacity*"),
            (
                "another machine is first in the queue",
                |s| s.reservations.enqueue("ns/z", &"pve1".into()),
                "queue pve1",
            ),
            ("just after a failure", fail_on_pve1, "rest VMCreateFailed: attempt 1 on pve1: oops*"),
            (
                "after the back-off",
                |s| {
                    fail_on_pve1(s);
                    s.seconds = 5;
                },
                r#"note /vm={"host":"pve2"*"#,
            ),
        ],
    );
}

#[test]
fn a_vm_that_the_record_has_lost_is_found_and_not_made_again() {
    check(
        Scene::new,
        &[
            (
                "it has the marker",
                |s| list_namesake(s, s.our_vm(&[])),
                r#"note /vm=*"stage":"Made","vmid":100}"#,
            ),
            (
                "it only has the name",
                |s| list_namesake(s, s.our_vm(&[("description", "")])),
                r#"note /vm=*"vmid":1007}"#,
            ),
            (
                "its marker has another UUID",
                |s| {
                    list_namesake(s, s.our_vm(&[]));
                    s.record.uuid = Uuid::from_u128(2);
                },
                "rest VMOwnershipUnclear*",
            ),
            ("there is none", |s| s.record.lost = true, "rest VMNotFound*"),
        ],
    );
}

#[test]
fn a_placed_machine_is_cloned() {
    check(
        || Scene::at(Stage::Placed),
        &[
            ("all is there", |_| {}, "call make Clone *capve: uuid=* vmid=100 machine=ns/m\"*"),
            ("the template is read live first", |s| s.observed.source = None, "look Source*"),
            (
                "the template is a VM now",
                |s| s.observed.source = Some(Some(fixtures::vm(at("pve1", 9000), &[]))),
                "note /vm/discard=*is changed*",
            ),
            ("the VMID is taken", |s| s.observed.is_free = Some(false), r#"note /vm/discard="vmidTaken""#),
            ("the host is offline", Scene::lose_host, "note /vm/discard=*the host went offline*"),
            (
                "a call has just failed",
                |s| s.pace.retry_later(Reason::ProxmoxUnreachable.into(), time(0)),
                "rest ProxmoxUnreachable*",
            ),
        ],
    );
}

#[test]
fn a_clone_whose_answer_was_lost_is_looked_for() {
    fn see_stub(scene: &mut Scene) {
        scene.see(Sighting::Vm(fixtures::vm(at("pve1", 100), &[("lock", "clone")])));
    }
    let start = || {
        let mut scene = Scene::at(Stage::Placed);
        scene.attempt().unaccounted = true;
        scene
    };
    check(
        start,
        &[
            ("not read yet", |_| {}, "look Vm*"),
            ("it worked", |s| s.see_ours(&[]), r#"note /vm/stage="Made""#),
            ("it never arrived", |s| s.see(Sighting::Free), "call make *"),
            ("it still runs", see_stub, "rest VMCreating: VM 100 on pve1: making the VM"),
            (
                "it runs past the deadline",
                |s| {
                    see_stub(s);
                    s.seconds = 900;
                },
                "note /vm/discard=*timeouts.create*",
            ),
            ("another got the VMID", Scene::see_a_strangers, r#"note /vm/discard="vmidTaken""#),
        ],
    );
}

#[test]
fn a_made_vm_is_configured() {
    check(
        || Scene::at(Stage::Made),
        &[
            ("it is read live first", |s| s.observed.vm = None, "look Vm*"),
            ("the change carries the digest", |_| {}, r#"call configure *"digest": "d1"*"#),
            ("it is protected", |s| s.see_ours(&[("protection", "1")]), r#"call edit *"protection": "0"*"#),
            (
                "its disk is elsewhere",
                |s| s.spec(json!({ "storage": "local-lvm" })),
                r#"call move_disk *"storage": "local-lvm"*"#,
            ),
            ("it is locked", |s| s.see_ours(&[("lock", "backup")]), "rest VMLocked*"),
            ("it was removed", |s| s.see(Sighting::Free), "note /vm/discard=*was removed*"),
            (
                "it cannot be read",
                |s| s.see(Sighting::Hidden(error(ErrorKind::Forbidden))),
                "rest PermissionDenied*",
            ),
            ("its host is down", Scene::lose_host, "rest HostUnreachable*"),
        ],
    );
}

#[test]
fn a_configured_vm_gets_its_seed() {
    check(
        || Scene::at(Stage::Configured),
        &[
            (
                "its disk is too small",
                |s| s.spec(json!({ "rootDisk": { "size": "20Gi" } })),
                "call resize *21474836480*",
            ),
            ("there is no seed", |_| {}, "call upload *-100-1.iso*"),
            (
                "the seed would travel by SSH",
                |s| s.observed.needs_ssh = Some(true),
                "call upload *-clean.iso*",
            ),
            (
                "the data has gone",
                |s| s.inputs.data = Err(Reason::BootstrapDataInvalid.into()),
                "rest BootstrapDataInvalid*",
            ),
            (
                "the record comes before the seed is attached",
                |s| s.attempt().seeds.current = Some(s.seed(true)),
                r#"note /vm/stage="StartRequested""#,
            ),
            (
                "the record is older than the VM's start",
                |s| {
                    s.attempt().seeds.current = Some(s.seed(true));
                    s.see_ours(&[]);
                },
                r#"note /vm/boot=* /vm/stage="Started""#,
            ),
        ],
    );
}

#[test]
fn a_vm_is_given_up_only_while_it_cannot_have_booted() {
    fn fail_start(scene: &mut Scene) {
        scene.attempt().start_error = Some("oops".into());
    }
    check(
        || Scene::at(Stage::StartRequested),
        &[
            (
                "the seed is not attached",
                |s| s.see_ours(&[("ide2", "none,media=cdrom")]),
                "call edit *start=requested*-100-1.iso,media=cdrom*",
            ),
            ("the seed is attached", |_| {}, "call start *"),
            ("the start failed", fail_start, r#"note /vm/discard={"failed":"oops"}"#),
            (
                "the start failed, yet it runs",
                |s| {
                    fail_start(s);
                    s.observed.is_running = Some(true);
                },
                r#"note /vm/boot=* /vm/stage="Started"*"#,
            ),
        ],
    );
    check(
        || Scene::at(Stage::MayHaveBooted),
        &[
            ("it runs", |s| s.observed.is_running = Some(true), r#"note /vm/boot=* /vm/stage="Started""#),
            ("a later start failed", fail_start, "call start *"),
            (
                "starts fail up to the deadline",
                |s| {
                    fail_start(s);
                    s.seconds = 900;
                },
                "beyond repair VMCreateFailed*",
            ),
            ("it was removed", |s| s.see(Sighting::Free), "beyond repair VMNotFound*"),
        ],
    );
}
