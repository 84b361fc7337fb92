use super::*;
use crate::{proxmox::Vmid, time::after};

fn time(seconds: u64) -> Timestamp {
    after(Timestamp::UNIX_EPOCH, Duration::from_secs(seconds))
}

fn config(backend: u8) -> Config {
    Config::new(([192, 0, 2, 1], 6443).into(), 6443, &[], &[[192, 0, 2, backend].into()]).unwrap()
}

/// What a check for `config(1)` found, or an outage of Proxmox in its place.
#[derive(Clone, Copy, Debug)]
enum Event {
    Serves,
    ServesAnotherConfig,
    RejectsTheConfig,
    Down,
    SilentWithOpenPort,
    Outage,
}
use Event::*;

/// The health after events at the given seconds.
fn after_events(events: &[(u64, Event)]) -> Health {
    let mut health = Health::new(Uuid::nil());
    let serving = |backend| Reply::Serving { digest: config(backend).digest().into(), healthy_backends: 1 };
    for (seconds, event) in events {
        let finding = match event {
            Serves => Finding::Replied(serving(1)),
            ServesAnotherConfig => Finding::Replied(serving(2)),
            RejectsTheConfig => Finding::Replied(Reply::Rejected("oops".into())),
            Down => Finding::Replied(Reply::NotServing("oops".into())),
            SilentWithOpenPort => Finding::port_open("oops"),
            Outage => {
                health.note_outage(Reason::ProxmoxUnreachable.into());
                continue;
            }
        };
        health.note(finding, config(1).digest(), time(*seconds));
    }
    health
}

#[test]
fn only_an_unbroken_run_of_failed_checks_is_death() {
    use Reason::{InvalidConfiguration, LoadBalancerNotServing, LoadBalancerUnmanageable, Ready};
    for (events, reason, is_dead) in [
        (&[][..], Ready, false),
        (&[(0, Serves)], Ready, false),
        (&[(0, Down), (119, Down)], LoadBalancerNotServing, false),
        (&[(0, Down), (120, Down)], LoadBalancerNotServing, true),
        (&[(0, Down), (120, Down), (123, Serves)], Ready, false),
        (&[(0, Down), (60, Serves), (120, Down)], LoadBalancerNotServing, false),
        (&[(0, Down), (60, Outage), (120, Down)], LoadBalancerNotServing, false),
        (&[(0, Down), (60, SilentWithOpenPort), (120, Down)], LoadBalancerNotServing, false),
        (&[(0, SilentWithOpenPort), (900, SilentWithOpenPort)], LoadBalancerUnmanageable, false),
        (&[(0, RejectsTheConfig), (900, RejectsTheConfig)], InvalidConfiguration, false),
    ] {
        let health = after_events(events);
        assert_eq!((health.state().reason, health.is_dead(PATIENCE)), (reason, is_dead), "{events:?}");
    }
}

#[test]
fn the_next_command_is_a_probe_unless_the_config_is_behind() {
    let (probe, apply) =
        (|| Some((Command::probe(), false)), |backend| Some((Command::apply(&config(backend)), true)));
    for (last, seconds, wanted, expected) in [
        (None, 0, 1, probe()),
        (Some(Serves), 19, 1, None),
        (Some(Serves), 20, 1, probe()),
        (Some(Serves), 0, 2, apply(2)),
        (Some(ServesAnotherConfig), 1, 1, apply(1)),
        (Some(Down), 2, 1, None),
        (Some(Down), 3, 1, probe()),
        (Some(RejectsTheConfig), 19, 1, None),
    ] {
        let mut health = after_events(last.map(|event| (0, event)).as_slice());
        assert_eq!(
            health.due_command(&config(wanted), time(seconds)),
            expected,
            "{seconds} s after {last:?}"
        );

        let vm = VmRef { host: "pve1".into(), vmid: Vmid(100) };
        health.running = Some(RunningCommand { vm, pid: 1, since: time(0), wanted: String::new() });
        assert_eq!(health.due_command(&config(wanted), time(seconds)), None, "one command at a time");
    }
}

#[test]
fn an_error_counts_against_the_guest_only_if_it_is_the_guests() {
    use {ErrorKind::*, Reason::*};
    for (kind, lasted, expected) in [
        (AgentSilent, 0, Some(LoadBalancerNotServing)),
        (Forbidden, 0, Some(PermissionDenied)),
        (Lost, 9, None),
        (Lost, 10, Some(LoadBalancerNotServing)),
        (Unreachable, 900, None),
        (ErrorKind::HostUnreachable, 900, None),
    ] {
        let mut health = after_events(&[]);
        let [_, finding] = [0, lasted].map(|seconds| health.explain(Error::new(kind, "oops"), time(seconds)));
        let reason = finding.ok().map(|finding| {
            health.note(finding, "", time(lasted));
            health.state().reason
        });
        assert_eq!(reason, expected, "{kind:?} for {lasted} s");
    }
}

#[test]
fn an_outage_does_not_turn_a_load_balancer_that_served() {
    for (last, expected) in [(Serves, Reason::Ready), (Down, Reason::ProxmoxUnreachable)] {
        assert_eq!(
            after_events(&[(0, last)]).note_outage(Reason::ProxmoxUnreachable.into()).reason,
            expected
        );
    }
}
