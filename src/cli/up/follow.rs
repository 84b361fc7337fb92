//! Following the cluster until its Nodes are Ready, and handing over its kubeconfig.

use std::{io::Write, path::Path, time::Duration};

use jiff::Timestamp;
use kube::config::Kubeconfig;
use tempfile::NamedTempFile;

use super::rollout::{End, Groups, Rollout};
use crate::{
    api::units::show_duration,
    capi::CLUSTER_NAME_LABEL,
    cli::{
        ask::Stop,
        status,
        store::{CONTROL_PLANE, DEPLOYMENT, MACHINE_SET, SECRET, Store, secret_text},
    },
    overview::Overview,
    time::between,
};

pub(super) async fn until_ready(
    store: &Store,
    name: &str,
    has_cni: bool,
    limit: Duration,
) -> Result<End, Stop> {
    let (mut rollout, started) = (Rollout::new(has_cni), Timestamp::now());
    let judge = async |overview: &Overview| {
        let now = Timestamp::now();
        let Some(cluster) = overview.clusters.first().filter(|cluster| !cluster.deleting) else {
            return Some(End::Stuck("the cluster has been deleted".into()));
        };
        // The watch says so if the management cluster is out of reach.
        let end = groups(store, name).await.ok().and_then(|groups| rollout.judge(cluster, &groups, now));
        let is_late = between(started, now) >= limit;
        end.or(is_late.then(|| {
            End::Stuck(format!("it is not ready after {}; --timeout gives it longer", show_duration(limit)))
        }))
    };
    status::follow_cluster(store.client.clone(), name, judge).await
}

async fn groups(store: &Store, name: &str) -> Result<Groups, Stop> {
    let label = format!("{CLUSTER_NAME_LABEL}={name}");
    let plane = format!("{name}-control-plane");
    let (plane, deployments, sets) = tokio::try_join!(
        store.get(CONTROL_PLANE, &plane),
        store.list(DEPLOYMENT, &label),
        store.list(MACHINE_SET, &label)
    )?;
    Ok(Groups { owners: plane.into_iter().chain(deployments).collect(), sets })
}

/// The one context in the kubeconfig that Cluster API makes for a cluster.
pub(super) fn admin_context(name: &str) -> String {
    format!("{name}-admin@{name}")
}

/// Refuses to replace a file that is anything but an earlier kubeconfig of this cluster.
pub(super) fn check_kubeconfig_path(name: &str, path: &Path) -> Result<(), String> {
    let is_ours = |file: Kubeconfig| file.contexts.iter().all(|context| context.name == admin_context(name));
    match !path.exists() || Kubeconfig::read_from(path).is_ok_and(is_ours) {
        true => Ok(()),
        false => Err(format!(
            "{} exists, and is not this cluster's kubeconfig: name another with --write-kubeconfig",
            path.display()
        )),
    }
}

/// Says whether the cluster has a kubeconfig yet. The file is whole or absent, and only its owner can read it.
pub(super) async fn write_kubeconfig(store: &Store, name: &str, path: &Path) -> Result<bool, Stop> {
    let secret = store.get(SECRET, &format!("{name}-kubeconfig")).await?;
    let Some(kubeconfig) = secret.and_then(|secret| secret_text(&secret, "value")) else { return Ok(false) };
    let write = || -> std::io::Result<()> {
        let mut file = NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
        file.write_all(kubeconfig.as_bytes())?;
        Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|error| {
        format!("cannot write {}: {error}; name another with --write-kubeconfig", path.display())
    })?;
    Ok(true)
}
