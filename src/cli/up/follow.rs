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

/// Refuses a missing folder, and a file that holds anything but an earlier kubeconfig of this cluster.
pub(super) fn check_kubeconfig_path(name: &str, path: &Path) -> Result<(), String> {
    // Any YAML mapping reads as a kubeconfig without contexts.
    let is_ours = |file: Kubeconfig| matches!(&file.contexts[..], [only] if only.name == admin_context(name));
    let has_folder = path.parent().is_some_and(|folder| folder.join(".").is_dir());
    let problem = match path.metadata() {
        Err(_) if has_folder => return Ok(()),
        Err(_) => "is in a folder that does not exist",
        Ok(file) if file.is_file() && file.len() == 0 => return Ok(()),
        Ok(_) if Kubeconfig::read_from(path).is_ok_and(is_ours) => return Ok(()),
        Ok(_) => "exists, and is not this cluster's kubeconfig",
    };
    Err(format!("{} {problem}: name another with --write-kubeconfig", path.display()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_empty_file_or_this_clusters_kubeconfig_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        assert_eq!(check_kubeconfig_path("c", &path), Ok(()));
        assert_eq!(check_kubeconfig_path("c", Path::new("not-there.kubeconfig")), Ok(()));
        assert!(check_kubeconfig_path("c", &path.join("below")).unwrap_err().contains("folder"));
        for (text, is_replaced) in [
            ("", true),
            ("contexts: [{name: c-admin@c}]", true),
            ("contexts: [{name: c-admin@c}, {name: work}]", false),
            ("replicas: 3", false),
            ("# notes", false),
        ] {
            std::fs::write(&path, text).unwrap();
            assert_eq!(check_kubeconfig_path("c", &path).is_ok(), is_replaced, "{text}");
        }
    }
}
