//! A machine that is gone, from what its PveCluster remembers of it.

use kube::{Api, ResourceExt};

use crate::{
    api::{
        PveCluster, Reason,
        cluster::RecentFailure,
        report::{Report, Verdict},
    },
    cli::management::{Error, ask},
};

/// The report of the latest failure that is listed for the machine `name`.
pub(super) async fn report(clusters: &Api<PveCluster>, name: &str) -> Result<Option<Report>, Error> {
    let clusters = ask(clusters.list(&Default::default())).await?;
    let failures = clusters.iter().flat_map(|cluster| {
        cluster
            .status
            .iter()
            .flat_map(|status| &status.recent_failures)
            .map(move |failure| (cluster, failure))
    });
    let own = failures.filter(|(_, failure)| failure.machines().any(|machine| machine == name));
    let latest = own.max_by_key(|(_, failure)| failure.time.0);
    Ok(latest.map(|(cluster, failure)| report_of(failure.bounded(), name, &cluster.name_any())))
}

fn report_of(failure: RecentFailure, name: &str, cluster: &str) -> Report {
    let RecentFailure { machine, owner, time, reason, cause, message, hint, log, .. } = failure;
    let source = if machine == name || owner.as_deref() == Some(name) {
        format!("it failed at {:.0}", time.0)
    } else {
        format!("these are the words of {machine}, which failed in the same way later, at {:.0}", time.0)
    };
    // Every other reason is a failure that the guest gave no proof of.
    let is_proved = reason.parse() == Ok(Reason::BootstrapFailed);
    Report {
        verdict: if is_proved { Verdict::Failed } else { Verdict::Unknown },
        cause: cause.and_then(|cause| serde_json::from_value(cause.into()).ok()),
        message: if is_proved { message } else { format!("{reason}: {message}") },
        hint,
        warnings: vec![format!("the machine is gone, so this is from the PveCluster {cluster}; {source}")],
        log,
    }
}
