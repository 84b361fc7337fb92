//! One fault at each step of a story in turn. Every run must end as the one without a fault does.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use capve::api::{PveCluster, PveMachine};
use pve_sim::{Fault, Outcome, Rule, Script};
use serde_json::{Value, json};

use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Story {
    Creation,
    /// The first VM does not start, and is made again.
    FailureBeforeBoot,
    /// The first guest cannot join, and its machine is replaced.
    FailedBootstrap,
    Deletion,
}

#[derive(Clone, Debug)]
enum Blow {
    Write(Mishap),
    Read(Mishap),
    Task(Fault),
}

/// Counts the steps that a blow could strike, while the story is in the part that it is about.
#[derive(Default)]
struct Steps {
    are_counted: AtomicBool,
    count: AtomicUsize,
}

impl Steps {
    fn next_is(&self, step: usize) -> bool {
        self.are_counted.load(Relaxed) && self.count.fetch_add(1, Relaxed) + 1 == step
    }
}

#[derive(Debug)]
struct Ending {
    steps: usize,
    vms_made: usize,
    failures_listed: u32,
    vm: BTreeMap<String, String>,
}

fn every_step(story: Story, source: Value, blow: Blow) {
    let run = |step| {
        let ending = trial(world(), async |rig| {
            let telling = tell(rig, story, &source, aim(rig, blow.clone(), step));
            match blow {
                // The lock that a killed task leaves is the one thing that needs a person.
                Blow::Task(Fault::KillTask) => rig.attended(telling).await,
                _ => telling.await,
            }
        });
        ending.unwrap_or_else(|why| panic!("{story:?} with {blow:?} number {step}: {why}"))
    };
    let clean = run(0);
    assert!(clean.steps >= 3, "{clean:?}");
    for step in 1..=clean.steps {
        let ending = run(step);
        let context = format!("{story:?} with {blow:?} number {step}");
        assert!(ending.steps >= step, "{context} never struck");
        assert_eq!((&ending.vm, ending.failures_listed), (&clean.vm, clean.failures_listed), "{context}");
        // Only a failed task is a reason to make a VM once more.
        let spare = usize::from(matches!(blow, Blow::Task(_)));
        assert!(ending.vms_made <= clean.vms_made + spare, "{context}: {} VMs were made", ending.vms_made);
    }
}

fn aim(rig: &Rig, blow: Blow, step: usize) -> Arc<Steps> {
    let steps = Arc::new(Steps::default());
    let counter = steps.clone();
    match blow {
        Blow::Write(mishap) => {
            rig.intercept(move |sent| (sent.is_write() && counter.next_is(step)).then_some(mishap))
        }
        Blow::Read(mishap) => {
            rig.intercept(move |sent| (!sent.is_write() && counter.next_is(step)).then_some(mishap))
        }
        Blow::Task(fault) => {
            rig.sim.inject(Rule::when(move |call| call.starts_task() && counter.next_is(step)), fault);
        }
    }
    steps
}

async fn tell(rig: &Rig, story: Story, source: &Value, steps: Arc<Steps>) -> Ending {
    let count = |on: bool| steps.are_counted.store(on, Relaxed);
    // A spec for which every kind of call is needed.
    let spec = json!({
        "hosts": ["pve2"],
        "storage": "local-lvm",
        "rootDisk": {"size": "30Gi"},
        "tags": ["team-a"],
        "interfaces": [{"bridge": "vmbr0", "addressesFromPools": [from_pool("lan")]}],
        "timeouts": {"create": "3m"},
    });
    let fails = move |name: &str| story == Story::FailedBootstrap && name == "w";
    rig.set_guests(move |boot| {
        Script::new(if fails(&boot.name) { Outcome::KubeadmFails } else { Outcome::Success })
    });
    rig.add_cluster("c", json!({}));
    rig.add_machine("c", "w", merged(spec, source));

    let limit = mins(30);
    match story {
        Story::Creation => count(true),
        Story::FailureBeforeBoot => {
            let failure = Fault::FailTask("start failed: QEMU exited with code 1".into());
            let start = rig.sim.inject(Rule::on("POST", "/nodes/*/qemu/*/status/start").nth(1), failure);
            rig.run_until(limit, |rig| rig.sim.hits(start) == 1).await;
            count(true);
            rig.run_until(limit, |rig| rig.vms_made("w") == 2 || rig.is_ready("w")).await;
            count(false);
        }
        Story::FailedBootstrap => {
            rig.run_until(limit, |rig| rig.vm("w").is_some_and(|vm| vm.running)).await;
            count(true);
            rig.run_until(limit, |rig| !rig.kube.exists::<PveMachine>("w")).await;
            count(false);
        }
        Story::Deletion => {}
    }
    let survivor = if story == Story::FailedBootstrap { "w-r1" } else { "w" };
    rig.run_until(limit, |rig| rig.is_ready(survivor) && rig.unrest().is_none()).await;
    count(false);
    rig.settle().await;
    let failures =
        rig.kube.get::<PveCluster>("c").and_then(|cluster| cluster.status).unwrap().recent_failures;
    let vm = shape(rig.vm(survivor).unwrap().config);

    count(story == Story::Deletion);
    rig.delete_cluster("c");
    rig.run_until(limit, |rig| !rig.kube.exists::<PveCluster>("c")).await;
    count(false);
    rig.assert_nothing_is_left().await;
    Ending {
        steps: steps.count.load(Relaxed),
        vms_made: rig.vms_made("w"),
        failures_listed: failures.iter().map(|failure| failure.count).sum(),
        vm,
    }
}

/// A VM's config, without what differs from one VM to the next.
fn shape(mut config: BTreeMap<String, String>) -> BTreeMap<String, String> {
    for (key, value) in &mut config {
        if ["description", "meta", "smbios1", "vmgenid"].contains(&key.as_str()) {
            value.clear();
        } else if let Some((first, options)) = value.split_once(',') {
            // What comes first is a volume on its storage, or a MAC address with its model.
            *value = format!("{},{options}", first.split([':', '=']).next().unwrap_or_default());
        }
    }
    config
}

macro_rules! stories {
    ($($name:ident: $story:ident, $source:ident;)*) => {$(
        mod $name {
            use super::*;

            fn strike(blow: Blow) {
                every_step(Story::$story, $source(), blow);
            }

            #[test]
            fn crash_after_every_write() {
                strike(Blow::Write(Mishap::Crash));
            }

            #[test]
            fn lose_the_reply_to_every_write() {
                strike(Blow::Write(Mishap::LoseReply));
            }

            #[test]
            fn lose_the_reply_to_every_read() {
                strike(Blow::Read(Mishap::LoseReply));
            }

            #[test]
            fn let_every_write_act_late() {
                strike(Blow::Write(Mishap::ActLate(secs(20))));
            }

            #[test]
            fn serve_stale_reads_after_every_write() {
                strike(Blow::Write(Mishap::Stale(secs(30))));
            }

            #[test]
            fn fail_every_task() {
                strike(Blow::Task(Fault::FailTask("Input/output error".into())));
            }

            #[test]
            fn kill_every_task() {
                strike(Blow::Task(Fault::KillTask));
            }
        }
    )*};
}

stories! {
    creation_from_a_template: Creation, template;
    creation_from_an_image: Creation, image;
    failure_before_boot_from_a_template: FailureBeforeBoot, template;
    failure_before_boot_from_an_image: FailureBeforeBoot, image;
    // Once a VM has booted, its source makes no difference.
    failed_bootstrap: FailedBootstrap, template;
    deletion: Deletion, image;
}
