use super::*;

fn on_clone() -> Rule {
    Rule::on("POST", "/nodes/*/qemu/*/clone")
}

#[tokio::test]
async fn rules_pick_the_calls_that_they_name() {
    for (rule, expected) in [
        (Rule::any().nth(2), [200, 503, 200, 200]),
        (Rule::on("get", "/**").every(2), [200, 503, 200, 503]),
        (Rule::on("*", "/version").times(3), [503, 503, 503, 200]),
        (Rule::on("GET", "/version/*"), [200; 4]),
        (Rule::writes(), [200; 4]),
    ] {
        let api = Api::instant(Version::V9);
        let id = api.sim.inject(rule, Fault::refuse(503, "busy"));
        for status in expected {
            assert_eq!(api.get("/version").await.status, status);
        }
        assert_eq!(api.sim.hits(id), expected.iter().filter(|status| **status == 503).count());
        assert_eq!(api.sim.call_counts()["GET /version"], 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_without_an_answer_may_have_happened_or_be_yet_to() {
    for (fault, at_once) in
        [(Fault::LoseReply, true), (Fault::ActLate(seconds(20)), false), (Fault::Delay(seconds(40)), false)]
    {
        let api = Api::instant(Version::V9);
        api.sim.inject(on_clone(), fault);
        let reply = api.post(CLONE, json!({"newid": 100})).await;
        assert_eq!((reply.status, reply.body.len(), api.sim.vm(100).is_some()), (596, 0, at_once));
        sleep(seconds(21)).await;
        assert!(api.sim.vm(100).is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_gives_up_stops_nothing() {
    let api = Api::slow(Version::V9).with_vm();
    let path = vm("/config");
    assert!(
        tokio::time::timeout(Duration::from_millis(1), api.put(&path, json!({"cores": 7}))).await.is_err()
    );
    sleep(seconds(1)).await;
    assert_eq!(api.sim.vm(100).unwrap().get("cores"), Some("7"));
}

#[tokio::test(start_paused = true)]
async fn a_failed_clone_cleans_up_and_a_killed_one_does_not() {
    let api = Api::instant(Version::V9);
    api.sim.inject(Rule::tasks().nth(1), Fault::FailTask("disk error".into()));
    let started = api.post(CLONE, json!({"newid": 100})).await;
    let log = format!("{}/log", Api::task_path(&started));
    let total = api.get(&format!("{log}?limit=1")).await.json()["total"].as_u64().unwrap();
    assert_eq!(
        api.get(&format!("{log}?start={}", total - 1)).await.json(),
        json!({"total": total, "data": [{"n": total, "t": "TASK ERROR: clone failed: disk error"}]})
    );
    assert_eq!((api.sim.vm(100), api.disks_of(100).len()), (None, 0));

    api.sim.inject(on_clone(), Fault::KillTask);
    assert_eq!(api.run(CLONE, json!({"newid": 100})).await, "unexpected status");
    assert_eq!(api.end_of(api.delete(&vm("")).await).await, "VM is locked (clone)");
    api.sim.unlock_vm(100).unwrap();
    api.sim.inject(Rule::tasks(), Fault::WarnTask("slow disk".into()));
    assert_eq!(api.end_of(api.delete(&vm("?destroy-unreferenced-disks=1")).await).await, "WARNINGS: 1");
    assert!(api.disks_of(100).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_held_task_ends_when_released_or_aborted() {
    let (api, gate) = (Api::instant(Version::V9), Gate::new());
    api.sim.inject(on_clone(), Fault::HoldTask(gate.clone()));
    let (kept, aborted) =
        (api.post(CLONE, json!({"newid": 100})).await, api.post(CLONE, json!({"newid": 101})).await);
    gate.reached().await;
    sleep(seconds(3600)).await;
    assert_eq!(api.sim.running_tasks(), 2);
    api.delete(&Api::task_path(&aborted)).await.data();
    assert_eq!(api.end_of(aborted).await, "clone failed: received interrupt");
    gate.release();
    assert_eq!(api.end_of(kept).await, "OK");
    assert_eq!([100, 101].map(|vmid| api.sim.vm(vmid).is_some()), [true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_power_cut_kills_tasks_and_stops_vms() {
    let api = Api::slow(Version::V9);
    api.sim.add_vm(VmSpec::vm(200, "pve1", "a", "local-lvm").set("onboot", "1").running()).unwrap();
    let started = api.post(CLONE, json!({"newid": 100, "full": 1})).await;
    sleep(seconds(5)).await;
    api.sim.host_off("pve1").unwrap();
    assert_eq!(api.get(&vm("/config")).await.status, 595);
    assert_eq!(api.get("/nodes").await.data()[0]["status"], "offline");
    assert!(!api.sim.vm(200).unwrap().running);
    sleep(seconds(60)).await;
    api.sim.host_on("pve1").unwrap();
    assert_eq!(api.end_of(started).await, "unexpected status");
    assert_eq!((api.sim.vm(100).unwrap().get("lock"), api.sim.vm(200).unwrap().boots), (Some("clone"), 2));
}

#[tokio::test]
async fn without_quorum_only_reads_work_and_a_migrated_vm_looks_absent() {
    let api = Api::instant(Version::V9).with_vm();
    api.sim.set_quorum(false);
    assert_eq!(api.post(&vm("/status/start"), json!({})).await.phrase, "cluster not ready - no quorum?");
    assert_eq!(api.get("/cluster/status").await.data()[0]["quorate"], 0);
    api.sim.set_quorum(true);
    api.sim.migrate_vm(100, "pve3").unwrap();
    assert!(api.get(&vm("/config")).await.phrase.ends_with("100.conf' does not exist"));
    assert_eq!(api.run("/nodes/pve3/qemu/100/status/start", json!({})).await, "OK");
}
