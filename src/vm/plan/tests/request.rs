use super::*;

#[test]
fn a_task_is_followed_to_its_end_or_its_deadline() {
    let start = || {
        let mut scene = Scene::at(Stage::Placed);
        scene.run_task(Op::Make);
        scene
    };
    fn ignore_abort(scene: &mut Scene) {
        (scene.is_deleted, scene.observed.aborted, scene.seconds) = (true, true, 960);
    }
    check(
        start,
        &[
            ("not asked yet", |s| s.observed.task = None, "look Task*"),
            ("it runs", |s| s.seconds = 899, "rest VMCreating*making the VM"),
            ("it is overdue", |s| s.seconds = 900, "note /vm/discard=*still making the VM at the deadline*"),
            (
                "it began late",
                |s| {
                    s.seconds = 900;
                    s.attempt().request.as_mut().unwrap().at = time(890);
                },
                "rest VMCreating*",
            ),
            (
                "its host is silent at the deadline",
                |s| {
                    s.seconds = 900;
                    s.observed.task = Some(Err(error(ErrorKind::HostUnreachable)));
                },
                "rest HostUnreachable*",
            ),
            ("the attempt is given up", |s| s.attempt().discard = Some(Discard::VmidTaken), "abort"),
            ("it outlives the abort", ignore_abort, "rest VMDeleteFailed*although it was aborted*"),
        ],
    );
}

#[test]
fn the_end_of_a_request_changes_the_record_and_may_call_for_another_try() {
    use {ErrorKind::*, Stage::*};
    let (done, lost) = (|| Conclusion::Succeeded, || Conclusion::Unknown(error(Lost)));
    let failed = |kind| Conclusion::Failed(error(kind));
    for (stage, op, conclusion, expected, shown) in [
        (Placed, Op::Make, done(), r#"/stage="Made""#, None),
        (
            Placed,
            Op::Make,
            lost(),
            "/doubtUntil=*00:01:00Z\" /unaccounted=true",
            Some(Reason::ProxmoxUnreachable),
        ),
        (Placed, Op::Make, failed(VmidTaken), r#"/discard="vmidTaken""#, None),
        (Placed, Op::Make, failed(Other), r#"/discard={"failed":"making the VM: oops"}"#, None),
        (Placed, Op::Make, failed(HostUnreachable), "/discard=*", None),
        (Placed, Op::Make, failed(Forbidden), "", Some(Reason::PermissionDenied)),
        (Placed, Op::Download, failed(FileExists), "", None),
        (Made, Op::Configure, done(), r#"/stage="Configured""#, None),
        (Made, Op::Configure, failed(Busy), "", Some(Reason::VMCreating)),
        (Made, Op::Configure, failed(HostUnreachable), "", Some(Reason::HostUnreachable)),
        (Made, Op::MoveDisk, lost(), "/strayDisks=true", Some(Reason::ProxmoxUnreachable)),
        (StartRequested, Op::Start, done(), r#"/stage="Started""#, None),
        (StartRequested, Op::Start, lost(), r#"/stage="MayHaveBooted""#, Some(Reason::ProxmoxUnreachable)),
        (
            StartRequested,
            Op::Start,
            failed(Other),
            r#"/startError="starting the VM: oops""#,
            Some(Reason::VMCreating),
        ),
        (MayHaveBooted, Op::Edit, failed(Other), "", Some(Reason::VMCreating)),
        (Made, Op::Destroy, done(), "/destroyed=true", None),
    ] {
        let case = format!("{op:?} at {stage:?}: {conclusion:?}");
        let scene = Scene::at(stage);
        let old = scene.record.vm.clone().unwrap();
        let mut new = Attempt { request: Some(Request { op, at: time(0), task: None }), ..old.clone() };
        let state = conclude(scene.goal(), &mut new, conclusion, time(1));
        let changes = changes(&json!(old), &json!(new));
        assert!(fits(&changes, expected), "{case}: {changes}");
        assert_eq!(state.map(|state| state.reason), shown, "{case}");
    }
}
