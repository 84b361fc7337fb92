//! Reaching the workload clusters' Nodes.

use std::{future::ready, pin::pin, time::Duration};

use futures::{Stream, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{
    Api, Client, Config, ResourceExt,
    api::ListParams,
    config::{AuthInfo, Kubeconfig},
};
use tokio::time::{Instant, timeout, timeout_at};

use crate::capi::Cluster;

/// This is short, since a control plane that is still booting does not answer at all.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// The deadline of a list with all its pages, well within that of a pass.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// A Node lists its images, and so takes some 20 kB.
const PAGE_SIZE: u32 = 250;
/// The pages of four times as many Nodes as Kubernetes supports. A workload cluster is not trusted to end its list.
const MOST_PAGES: usize = 80;

pub enum ListError {
    NoSecret,
    /// The kubeconfig is not used, for this reason.
    Refused(&'static str),
    Failed(String),
}

impl ListError {
    pub fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

pub fn secret_name(cluster: &Cluster) -> String {
    format!("{}-kubeconfig", cluster.name_any())
}

/// The Nodes of the workload cluster, through its kubeconfig Secret.
pub async fn connect(secrets: &Api<Secret>, cluster: &Cluster) -> Result<Api<Node>, ListError> {
    let secret = secrets.get_opt(&secret_name(cluster)).await.map_err(ListError::failed)?;
    let text = secret.and_then(|secret| secret.data?.remove("value")).ok_or(ListError::NoSecret)?;
    let kubeconfig = self_contained(&String::from_utf8_lossy(&text.0)).map_err(ListError::Refused)?;
    // These errors may quote the Secret.
    let unusable = || ListError::Refused("holds a kubeconfig that cannot be used");
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.map_err(|_| unusable())?;
    (config.connect_timeout, config.default_retry) = (Some(CONNECT_TIMEOUT), false);
    Ok(Api::all(Client::try_from(config).map_err(|_| unusable())?))
}

/// Deletes the Node of a VM that is gone, if the cluster can be reached.
pub async fn delete_by_provider_id(
    secrets: &Api<Secret>,
    cluster: &Cluster,
    provider_id: &str,
) -> Option<()> {
    let api = timeout(TIMEOUT, connect(secrets, cluster)).await.ok()?.ok()?;
    let is_ours = |node: &Node| {
        ready(node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()) == Some(provider_id))
    };
    let name = pin!(list(&api).try_filter(is_ours)).try_next().await.ok()??.name_any();
    timeout(TIMEOUT, api.delete(&name, &Default::default())).await.ok()?.ok().map(drop)
}

/// Every Node, with one page of them in memory at a time.
pub fn list(api: &Api<Node>) -> impl Stream<Item = Result<Node, ListError>> + use<> {
    let (api, first) = (api.clone(), ListParams::default().limit(PAGE_SIZE));
    let deadline = Instant::now() + LIST_TIMEOUT;
    let read_page = move |(params, pages): (Option<ListParams>, usize)| {
        let api = api.clone();
        async move {
            let Some(params) = params.filter(|_| pages < MOST_PAGES) else { return Ok(None) };
            let page = timeout_at(deadline.min(Instant::now() + TIMEOUT), api.list(&params))
                .await
                .map_err(ListError::failed)?
                .map_err(ListError::failed)?;
            let token = page.metadata.continue_.filter(|token| !token.is_empty());
            let next = token.map(|token| params.continue_token(&token));
            Ok(Some((stream::iter(page.items.into_iter().map(Ok)), (next, pages + 1))))
        }
    };
    stream::try_unfold((Some(first), 0), read_page).try_flatten()
}

/// Parses a kubeconfig that needs nothing outside itself. Whoever can write the Secret must not get to run
/// programs or read files in the controller's Pod.
fn self_contained(text: &str) -> Result<Kubeconfig, &'static str> {
    let kubeconfig = Kubeconfig::from_yaml(text).map_err(|_| "holds no valid kubeconfig")?;
    let users = || kubeconfig.auth_infos.iter().filter_map(|user| user.auth_info.as_ref());
    let mut clusters = kubeconfig.clusters.iter().filter_map(|cluster| cluster.cluster.as_ref());
    let names_file = |user: &AuthInfo| {
        user.token_file.is_some() || user.client_certificate.is_some() || user.client_key.is_some()
    };
    if users().any(|user| user.exec.is_some() || user.auth_provider.is_some()) {
        Err("asks for an exec or auth-provider plugin, and none is run")
    } else if users().any(names_file) || clusters.any(|cluster| cluster.certificate_authority.is_some()) {
        Err("refers to a file, and none is read")
    } else {
        Ok(kubeconfig)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_list_that_never_ends_is_given_up_in_time() {
        let endless = tower::service_fn(async |_| {
            tokio::time::sleep(TIMEOUT * 4 / 5).await;
            let page = json!({"metadata": {"continue": "more"}, "items": []}).to_string();
            Ok::<_, kube::Error>(http::Response::new(kube::client::Body::from(page.into_bytes())))
        });
        let began = Instant::now();
        let nodes = list(&Api::all(Client::new(endless, "default"))).try_collect::<Vec<_>>().await;
        assert_eq!((nodes.is_err(), began.elapsed()), (true, LIST_TIMEOUT));
    }

    #[test]
    fn a_kubeconfig_may_neither_run_a_program_nor_name_a_file() {
        let refusal = |cluster: Value, user: Value| {
            let text = json!({"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": user}]});
            self_contained(&text.to_string()).err().unwrap_or_default()
        };
        assert_eq!(refusal(json!({"certificate-authority-data": "eA=="}), json!({"token": "t"})), "");
        assert!(refusal(json!({"certificate-authority": "ca.crt"}), json!({})).contains("file"));
        for key in ["tokenFile", "client-certificate", "client-key"] {
            assert!(refusal(json!({}), json!({key: "some-file"})).contains("file"), "{key}");
        }
        for user in [json!({"exec": {"command": "login"}}), json!({"auth-provider": {"name": "oidc"}})] {
            assert!(refusal(json!({}), user).contains("plugin"));
        }
    }
}
