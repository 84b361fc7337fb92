//! `capve down`: deletes a cluster, and follows it until nothing is left.

use std::{process::ExitCode, time::Duration};

use serde_json::Value;

use super::{
    access::{self, Session},
    ask::{Ask, Stop, say},
    management::{Management, object_name},
    status,
    store::{
        CLUSTER, CONTROL_PLANE, DEPLOYMENT, Kind, MACHINE, SECRET, Store, TEMPLATES, name_of, secret_text,
    },
};
use crate::{
    api::{GROUP, MADE_FOR_LABEL, OWN_TOKEN_ANNOTATION, conditions::one_line},
    capi::{CLUSTER_NAME_LABEL, PAUSED_ANNOTATION},
    overview::Overview,
    proxmox::{Client, Credentials, privileges::quote},
};

/// What `capve up` makes beside the Cluster. Some have no owner, and none has one before the Cluster is made.
const LEFTOVERS: [Kind<'_>; 9] = [
    CONTROL_PLANE,
    DEPLOYMENT,
    ("cluster.x-k8s.io/v1beta2", "MachineHealthCheck"),
    ("infrastructure.cluster.x-k8s.io/v1alpha1", "PveCluster"),
    TEMPLATES[0],
    TEMPLATES[1],
    ("ipam.cluster.x-k8s.io/v1alpha2", "InClusterIPPool"),
    ("addons.cluster.x-k8s.io/v1beta2", "ClusterResourceSet"),
    SECRET,
];
/// Finalizers of other controllers hold some of those for a moment.
const LEFTOVER_POLL: Duration = Duration::from_millis(500);
const LEFTOVER_POLLS: usize = 240;

/// Delete a cluster with its VMs and their disks, and follow it until nothing is left
#[derive(clap::Args)]
#[command(after_help = "\
Tokens that `capve up` made for the cluster are removed too, if you log in.
A VM on a dead host holds up the deletion until that host is back, and is named meanwhile.

Exit status: 0 the cluster is gone, 2 could not run, 130 you stopped it.")]
pub struct Args {
    /// The cluster's name
    name: String,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    management: Management,
    #[command(flatten)]
    login: access::Args,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        Box::pin(self.down(Ask::new(self.yes))).await.map_or_else(Stop::report, |()| ExitCode::SUCCESS)
    }

    async fn down(&self, ask: Ask) -> Result<(), Stop> {
        let name = &object_name(&self.name.to_lowercase())?.to_owned();
        let store = &Store::new(self.management.connect().await?);
        let (place, label) =
            (format!("{}/{name}", store.client.default_namespace()), format!("{MADE_FOR_LABEL}={name}"));
        let cluster = store.get(CLUSTER, name).await?;
        if cluster.is_none() && leftovers(store, &label).await?.is_empty() {
            return Err(format!("there is no cluster {place}; `capve status -A` lists them").into());
        }
        if let Some(cluster) = &cluster {
            check_is_deletable(store, cluster).await?;
        }
        let machines = store.list(MACHINE, &format!("{CLUSTER_NAME_LABEL}={name}")).await?.len();
        say(format_args!("The management cluster is {}.", self.management.describe().await));
        if !ask.confirm(
            &format!("Delete the cluster {place}, its {machines} machines and all on their disks?"),
            false,
        )? {
            return Err(Stop::Interrupted);
        }
        let secrets = store.list(SECRET, &label).await?;
        let tokens = secrets
            .iter()
            .filter_map(|secret| secret["metadata"]["annotations"][OWN_TOKEN_ANNOTATION].as_str());
        let tokens: Vec<_> = tokens.filter(|token| is_own_token(token, name)).collect();

        // The login comes first, since the Secrets that name the tokens go with the cluster.
        let session = if tokens.is_empty() { None } else { self.log_in(&secrets, ask).await? };
        for (user, name) in
            tokens.iter().filter_map(|token| token.split_once('!')).filter(|_| session.is_none())
        {
            let command = format!("pveum user token remove {} {}", quote(user), quote(name));
            say(one_line(&format!("Its API token will be left. Afterwards, run on a host: {command}")));
        }
        if cluster.is_some() {
            store.delete(CLUSTER, name).await?;
            let is_gone = async |overview: &Overview| overview.clusters.is_empty().then_some(());
            status::follow_cluster(store.client.clone(), name, is_gone).await?;
        }
        if let Some(session) = session {
            for token in &tokens {
                session.delete_token(token).await?;
                say(format_args!("Removed the API token {}.", one_line(token)));
            }
            for (user, _) in tokens.iter().filter_map(|token| token.split_once('!')) {
                session.delete_user_if_unused(user).await?;
            }
        }
        remove_leftovers(store, &label).await?;
        say(format_args!("\nThe cluster {place} is gone."));
        Ok(())
    }

    /// A token cannot remove itself, so that takes an administrator, on the Proxmox that the cluster is on.
    async fn log_in(&self, secrets: &[Value], ask: Ask) -> Result<Option<Session>, Stop> {
        const OFFER: &str = "Log in to Proxmox, to remove the cluster's API tokens too?";
        if self.login.host.is_none() && !(ask.is_interactive() && ask.confirm(OFFER, true)?) {
            return Ok(None);
        }
        let session = self.login.log_in(ask).await?;
        for stored in
            secrets.iter().filter_map(|secret| Credentials::parse(|key| secret_text(secret, key)).ok())
        {
            let here =
                Credentials { token: stored.token, secret: stored.secret, ..session.credentials().clone() };
            if Client::connect(here)?.version().await.is_err() {
                return Err("this Proxmox does not take the cluster's token: give --host of the one that the cluster is on".to_owned().into());
            }
        }
        Ok(Some(session))
    }
}

/// Anyone may write an annotation, so the token's user must bear it out.
fn is_own_token(id: &str, cluster: &str) -> bool {
    let users = [access::cluster_user(cluster), access::csi_user(cluster)];
    id.split_once('!').is_some_and(|(user, _)| users.iter().any(|own| own == user))
}

async fn check_is_deletable(store: &Store, cluster: &Value) -> Result<(), Stop> {
    let (name, infrastructure) = (name_of(cluster), &cluster["spec"]["infrastructureRef"]);
    if infrastructure["kind"] != "PveCluster" || infrastructure["apiGroup"] != GROUP {
        return Err(format!("the cluster {name} does not run on capve: delete it with kubectl").into());
    }
    if cluster["spec"]["paused"] == true || cluster["metadata"]["annotations"][PAUSED_ANNOTATION].is_string()
    {
        return Err(format!(
            "the cluster {name} is paused, so nothing would remove its VMs: unpause it first"
        )
        .into());
    }
    for version in ["v1alpha2", "v1alpha1"].map(|version| format!("{GROUP}/{version}")) {
        let selector = format!("{CLUSTER_NAME_LABEL}={name}");
        if !store.list((&version, "ProxmoxCluster"), &selector).await.unwrap_or_default().is_empty() {
            return Err(format!(
                "CAPMOX's objects would be left for good: run `capve adopt {name} --finish` first"
            )
            .into());
        }
    }
    // The manager would destroy the VM that it runs on, and leave the others behind.
    let machines = store.list(MACHINE, &format!("{CLUSTER_NAME_LABEL}={name}")).await?;
    let nodes = store.within(None).list(("v1", "Node"), "").await.unwrap_or_default();
    let is_here = |machine: &Value| {
        nodes.iter().any(|node| {
            node["spec"]["providerID"].is_string()
                && node["spec"]["providerID"] == machine["spec"]["providerID"]
        })
    };
    if machines.iter().any(is_here) {
        return Err(format!(
            "the cluster {name} manages itself: `clusterctl move` it to another cluster first"
        )
        .into());
    }
    Ok(())
}

async fn leftovers(store: &Store, label: &str) -> Result<Vec<(Kind<'static>, String)>, Stop> {
    let mut all = Vec::new();
    for kind in LEFTOVERS {
        all.extend(store.list(kind, label).await?.iter().map(|object| (kind, name_of(object).to_owned())));
    }
    Ok(all)
}

async fn remove_leftovers(store: &Store, label: &str) -> Result<(), Stop> {
    let mut left = leftovers(store, label).await?;
    for _ in 0..LEFTOVER_POLLS {
        if left.is_empty() {
            return Ok(());
        }
        for (kind, name) in &left {
            store.delete(*kind, name).await?;
        }
        tokio::time::sleep(LEFTOVER_POLL).await;
        left = leftovers(store, label).await?;
    }
    let names: Vec<_> = left.iter().map(|((_, kind), name)| format!("{kind} {name}")).collect();
    Err(format!("{} will not go: look at its finalizers, and run this again", names.join(", ")).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_token_named_for_the_cluster_is_removed() {
        for id in ["capve-up-demo@pve!capi", "capve-up-demo@pve!capi-2", "capve-csi-demo@pve!csi"] {
            assert!(is_own_token(id, "demo"), "{id}");
        }
        for id in ["capve@pve!capi", "capve-up-demo-2@pve!capi", "capve-up-demo@pam!capi", "root@pam!capi"] {
            assert!(!is_own_token(id, "demo"), "{id}");
        }
    }
}
