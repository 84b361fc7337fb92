//! Running a bake for a person: its steps, its outcome, and Ctrl-C. `capve up --bake` shares this.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use tokio_util::sync::CancellationToken;

use crate::{
    api::conditions::one_line,
    bake::{Baker, Failure, Job, Outcome, Plan},
    blueprint::Blueprint,
    cli::{
        ask::{INTERRUPTED, Stop, say},
        diagnose,
    },
    manager::Signals,
    proxmox::Host,
    vm::spec::network::StaticAddress,
};

pub(in crate::cli) const TIMEOUT: &str = "30m";
const BY_HAND: &str =
    "In Proxmox, remove the VM whose name starts with capve-bake-, and the ISO in its CD drive.";

pub(in crate::cli) fn builder_address(address: IpNet, gateway: IpAddr) -> Result<StaticAddress, String> {
    if address.addr() == gateway || !address.contains(&gateway) {
        return Err(format!("{address} must be another address in the subnet of the gateway, {gateway}"));
    }
    Ok(StaticAddress { interface: 0, address, gateway: Some(gateway), default_route: None, metric: None })
}

pub(in crate::cli) fn hosts(hosts: &[Host]) -> String {
    Vec::from_iter(hosts.iter().map(Host::as_str)).join(", ")
}

/// Carries out the `plan`, and says whether machines can now be made from the template.
pub(in crate::cli) async fn bake(
    baker: &Baker,
    cluster: &Blueprint,
    plan: &Plan,
    address: Option<StaticAddress>,
    timeout: Duration,
) -> Result<bool, Stop> {
    let name = &plan.name;
    for (host, why) in &plan.skipped {
        say(format_args!("{host} gets no copy of {name}: {}", one_line(&why.detail)));
    }
    if plan.hosts.is_empty() {
        say(format_args!("The template {name} is baked already, on {}.", hosts(&plan.existing)));
        return Ok(true);
    }
    say(format_args!("Baking the template {name} on {}. That takes some minutes.", hosts(&plan.hosts)));
    let cancel = cancel_on_signal()?;
    let progress = &|host: &Host, step: &str| say(format_args!("  {host}: {}", one_line(step)));
    let outcomes = baker.bake(&Job { cluster, address, timeout, progress }, plan, &cancel).await;
    let was_interrupted = cancel.is_cancelled();
    // From here on a signal ends the process at once.
    cancel.cancel();
    outcomes.iter().for_each(|outcome| tell(name, outcome));
    let has_failed = outcomes
        .iter()
        .any(|outcome| matches!(outcome.template, Err(Failure::Proxmox(_) | Failure::Guest(..))));
    let has_copy = !plan.existing.is_empty() || outcomes.iter().any(|outcome| outcome.template.is_ok());
    if was_interrupted { Err(Stop::Interrupted) } else { Ok(has_copy && !has_failed) }
}

fn tell(name: &str, Outcome { host, template, leftover }: &Outcome) {
    match template {
        Ok(at) => say(format_args!("The template {name} is {at}.")),
        Err(Failure::Refused(why)) => {
            say(format_args!("{host} gets no copy of {name}: {}", one_line(&why.detail)))
        }
        Err(Failure::Proxmox(why)) => {
            say(format_args!("capve: the bake on {host} has failed: {}", why.message()))
        }
        Err(Failure::Guest(why, report)) => {
            say(diagnose::render(&format!("capve: the bake on {host} has failed: {}", why.reason), report));
        }
        Err(Failure::Cancelled) => {}
    }
    if let Some(why) = leftover {
        say(format_args!("capve: cannot clean up on {host}: {}\n{BY_HAND}", why.message()));
    }
}

/// A token that the first signal cancels. Once it is cancelled, a signal ends the process.
fn cancel_on_signal() -> Result<CancellationToken, Stop> {
    let mut signals = Signals::listen().map_err(|error| format!("cannot handle signals: {error}"))?;
    let cancel = CancellationToken::new();
    let trigger = cancel.clone();
    tokio::spawn(async move {
        loop {
            signals.next().await;
            if trigger.is_cancelled() {
                std::process::exit(INTERRUPTED.into());
            }
            say("\nRemoving what the bake has made. Another Ctrl-C leaves that to you.");
            trigger.cancel();
        }
    });
    Ok(cancel)
}
