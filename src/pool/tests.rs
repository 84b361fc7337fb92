use std::time::Duration;

use jiff::Timestamp;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, from_value, json};

use super::{Phase::*, *};
use crate::{
    api::{PveMachine, Reason, State, crds::MUTABLE_MACHINE_FIELDS, pool::VERSION_ANNOTATION},
    capi::{self, Machine},
};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn member(number: usize, phase: Phase, is_current: bool) -> Member {
    Member {
        name: format!("m-{number}"),
        created: at(number as i64),
        phase,
        is_current,
        is_marked: false,
        has_started: phase != Pending,
        trouble: None,
        deadline: None,
    }
}

fn alike(count: usize, phase: Phase, is_current: bool) -> Vec<Member> {
    (0..count).map(|number| member(number, phase, is_current)).collect()
}

fn removed(plan: &Plan) -> Vec<&str> {
    plan.remove.iter().map(|(name, _)| name.as_str()).collect()
}

fn carry_out(plan: &Plan, members: &mut Vec<Member>, made: &mut usize) {
    for member in members.iter_mut().filter(|member| removed(plan).contains(&member.name.as_str())) {
        member.phase = Leaving;
    }
    members.extend((0..plan.make).map(|n| member(100 + *made + n, Pending, true)));
    *made += plan.make;
}

fn count(members: &[Member], phase: Phase) -> usize {
    members.iter().filter(|member| member.phase == phase).count()
}

fn goals() -> impl Strategy<Value = Goal> {
    (0..8_usize, 0..4_usize, 0..4_usize)
        .prop_filter("the CRD refuses it", |(_, surge, unavailable)| surge + unavailable > 0)
        .prop_map(|(replicas, max_surge, max_unavailable)| Goal { replicas, max_surge, max_unavailable })
}

fn pools(marked: f64) -> impl Strategy<Value = Vec<Member>> {
    let phase = select(&[
        Leaving,
        Condemned,
        Unhealthy,
        Failed,
        Pending,
        Unavailable,
        Available,
        Available,
        Available,
    ]);
    prop::collection::vec((phase, any::<bool>(), prop::bool::weighted(marked)), 0..12).prop_map(|members| {
        let members = members.into_iter().enumerate();
        members
            .map(|(n, (phase, current, is_marked))| Member { is_marked, ..member(n, phase, current) })
            .collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_keeps_within_the_surge_and_the_floor(goal in goals(), mut members in pools(0.0), is_due: bool) {
        let (before, available) = (members.len(), count(&members, Available));
        carry_out(&plan(goal, &members, is_due), &mut members, &mut 0);
        prop_assert!(members.len() <= before.max(goal.replicas + goal.max_surge));
        prop_assert!(count(&members, Available) >= available.min(goal.replicas.saturating_sub(goal.max_unavailable)));
    }

    #[test]
    fn the_order_of_the_list_does_not_matter(goal in goals(), members in pools(0.2), is_due: bool) {
        let reversed: Vec<_> = members.iter().rev().cloned().collect();
        prop_assert_eq!(plan(goal, &members, is_due), plan(goal, &reversed, is_due));
    }

    /// Between passes one member moves on, and a pass may break off after any number of its writes.
    #[test]
    fn any_pool_comes_to_rest_as_it_should_be(
        goal in goals(), mut members in pools(0.2), chance in prop::collection::vec(any::<usize>(), 20),
    ) {
        let mut made = 0;
        for turn in 0..200 {
            let mut step = plan(goal, &members, turn % 3 == 0);
            if let Some(writes) = chance.get(turn) {
                step.make = step.make.min(writes % 3);
                step.remove.truncate(writes % 2);
            }
            carry_out(&step, &mut members, &mut made);
            // Old members that are unavailable stay so, and must not hold the rollout up.
            let moves = |member: &Member| member.phase == Leaving || (member.is_current && member.phase != Available);
            let moving: Vec<_> = (0..members.len()).filter(|index| moves(&members[*index])).collect();
            let Some(&index) = moving.get(chance[turn % chance.len()] % moving.len().max(1)) else { continue };
            match members[index].phase {
                Leaving => drop(members.remove(index)),
                Failed => members[index].phase = Condemned,
                Pending => members[index].phase = Unavailable,
                Unavailable => members[index].phase = Available,
                Condemned | Unhealthy | Available => {}
            }
        }
        prop_assert_eq!(plan(goal, &members, true), Plan::default());
        prop_assert!(members.iter().all(|member| member.is_current && member.phase == Available), "{members:?}");
        prop_assert_eq!(members.len(), goal.replicas);
        prop_assert!(made <= goal.replicas, "{made} were made");
        prop_assert!(summary(goal.replicas, &members).is_ready());
    }
}

#[test]
fn scaling_down_takes_the_marked_then_the_worst_then_the_newest() {
    let mut members = alike(5, Available, true);
    members[0].is_marked = true;
    members[1].phase = Unavailable;
    assert_eq!(plan(Goal::new(5, None), &members, true), Plan::default());
    assert_eq!(removed(&plan(Goal::new(4, None), &members, true)), ["m-0"]);
    assert_eq!(removed(&plan(Goal::new(2, None), &members, true)), ["m-0", "m-1", "m-4"]);
}

#[test]
fn a_rollout_removes_nothing_while_no_member_is_known_to_be_available() {
    let mut members = alike(5, Unavailable, false);
    assert_eq!(plan(Goal::new(5, None), &members, true), Plan { make: 1, remove: vec![] });
    members.push(member(5, Unavailable, true));
    assert_eq!(plan(Goal::new(5, None), &members, true), Plan::default());
}

#[test]
fn a_mended_template_replaces_all_that_never_served_at_once() {
    let members = [member(0, Failed, false), member(1, Pending, false), member(2, Available, false)];
    assert_eq!(removed(&plan(Goal::new(3, None), &members, false)), ["m-0", "m-1"]);
}

#[test]
fn rounds_of_replacement_slow_down_until_an_hour_passes_without_one() {
    let members = alike(2, Unhealthy, true);
    assert_eq!(plan(Goal::new(2, None), &members, false), Plan::default());
    assert_eq!(removed(&plan(Goal::new(2, None), &members, true)).len(), 2);

    let mut record = Record::load(Some("damaged"));
    assert_eq!(record.pause(at(0)), Duration::ZERO);
    let pauses = [0, 1, 2, 3, 4, 5, 6, 7, 100].map(|minute| {
        record.note_round(at(minute * 60));
        Record::load(Some(&record.encode())).pause(at(minute * 60)).as_secs()
    });
    assert_eq!(pauses, [15, 30, 60, 120, 240, 480, 900, 900, 15]);
}

#[test]
fn a_name_is_asked_for_until_it_is_seen_and_then_never_again() {
    let mut record = Record::default();
    let next = |record: &Record| record.next_names(&format!("{}.b", "a".repeat(46)), "uid").next().unwrap();
    let first = next(&record);
    assert!(first == next(&record) && !first.contains('.') && first.len() <= 63, "{first}");
    record.note_members(&[Member { name: first.clone(), ..member(0, Pending, true) }]);
    record.note_members(&[]);
    assert_eq!(next(&record), format!("{}2", first.strip_suffix('1').unwrap()));
}

#[test]
fn the_summary_counts_each_kind_of_trouble_the_gravest_first() {
    let mut members = alike(5, Available, true);
    members[0].trouble = Some(Trouble::Unhealthy("the Node is not ready".into()));
    for member in &mut members[3..] {
        member.trouble = Some(Trouble::Machine(State::new(Reason::BootstrapFailed, "kubeadm failed")));
    }
    assert_eq!(
        summary(5, &members).message(),
        "MachinesFailedBootstrap: 2 of 5 BootstrapFailed: kubeadm failed [m-3, m-4]; 1 of 5 unhealthy: the Node is not ready [m-0]"
    );
}

fn blueprint(changes: Value) -> Blueprint {
    let mut spec = json!({"source": {"template": {"vmid": 9000}}});
    json_patch::merge(&mut spec, &changes);
    Blueprint {
        spec: from_value(spec).unwrap(),
        version: Some("v1.34.0".into()),
        patience: Some((Duration::from_secs(600), at(0))),
    }
}

fn conditions(list: &[(&str, &str, &str)]) -> Value {
    let condition = |(kind, status, reason): &(&str, &str, &str)| json!({"type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": at(0)});
    list.iter().map(condition).collect()
}

fn pve_machine(reason: &str, has_started: bool) -> PveMachine {
    let object = json!({
        "metadata": {"name": "m", "creationTimestamp": at(0), "annotations": {VERSION_ANNOTATION: "v1.34.0"}},
        "spec": blueprint(json!({})).spec,
        "status": {"initialization": {"provisioned": has_started}, "conditions": conditions(&[("Ready", "False", reason)])},
    });
    from_value(object).unwrap()
}

#[test]
fn only_what_cannot_change_in_place_outdates_a_member() {
    let mut object = pve_machine("Ready", true);
    object.spec.provider_id = Some("proxmox://x".into());
    let is_current = |blueprint| Member::of(&object, None, Some(&blueprint), at(0)).is_current;
    let live =
        json!({"tags": ["a"], "timeouts": {"create": "1m"}, "bootstrapCheck": "None", "onFailure": "Keep"});
    assert!(MUTABLE_MACHINE_FIELDS.iter().all(|field| live.get(field).is_some()));
    assert!(is_current(blueprint(live)));
    assert!(!is_current(blueprint(json!({"cpu": {"cores": 4}}))));
    assert!(!is_current(Blueprint { version: Some("v1.35.0".into()), ..blueprint(json!({})) }));
}

#[test]
fn a_member_stalls_only_where_another_may_do_better() {
    let phase = |reason, second| {
        Member::of(&pve_machine(reason, false), None, Some(&blueprint(json!({}))), at(second)).phase
    };
    assert_eq!([phase("WaitingForOwner", 599), phase("WaitingForOwner", 600)], [Pending, Unhealthy]);
    assert_eq!([phase("ProxmoxUnreachable", 9999), phase("VMCreating", 9999)], [Pending, Pending]);
}

#[test]
fn the_machine_says_whether_a_member_serves_or_is_to_be_replaced() {
    let phase = |annotations: &[&str], list: &[_]| {
        let annotations: serde_json::Map<_, _> =
            annotations.iter().map(|key| (key.to_string(), json!(""))).collect();
        let machine = json!({"metadata": {"annotations": annotations}, "spec": {}, "status": {"conditions": conditions(list)}});
        Member::of(&pve_machine("Ready", true), Some(&from_value::<Machine>(machine).unwrap()), None, at(0))
            .phase
    };
    let sick = [("HealthCheckSucceeded", "False", "UnhealthyNode"), ("OwnerRemediated", "False", "Waiting")];
    assert_eq!(phase(&[], &[("Available", "True", "Available")]), Available);
    assert_eq!(phase(&[], &sick), Unhealthy);
    // The health check's triggerIf holds the remediation back.
    assert_eq!(phase(&[], &sick[..1]), Unavailable);
    assert_eq!(phase(&[capi::REMEDIATE_ANNOTATION], &[]), Condemned);
    assert_eq!(phase(&[capi::REMEDIATE_ANNOTATION, capi::SKIP_REMEDIATION_ANNOTATION], &sick), Unavailable);
}
