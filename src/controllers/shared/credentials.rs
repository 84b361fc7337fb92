//! The credentials Secret: reading it, and keeping it for as long as a cluster needs it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::{
    Context, Result, SecretName,
    objects::{self, annotation, is_deleting},
};
use crate::{
    api::{CREDENTIALS_ANNOTATION, PveCluster, Reason, State, secret_finalizer},
    capi::MOVE_LABEL,
    datacenter::Datacenter,
    proxmox::{Credentials, CredentialsError},
};

pub fn from_secret(secret: &Secret) -> Result<Credentials, CredentialsError> {
    Credentials::parse(|key| Some(String::from_utf8_lossy(&secret.data.as_ref()?.get(key)?.0).into_owned()))
}

/// The name of the cluster's own Secret, or `""` if it uses the one given at install.
pub fn name_in(cluster: &PveCluster) -> &str {
    cluster.spec.credentials_ref.as_ref().map_or("", |reference| &reference.name)
}

/// The Proxmox cluster that the Secret `name`, as [`name_in`] gives it, opens for `user`.
/// The Secret is read live, so that rotation needs no restart.
pub async fn datacenter(
    context: &Context,
    user: &impl ResourceExt,
    name: &str,
) -> Result<Result<Arc<Datacenter>, State>> {
    let invalid = |detail: String| Ok(Err(State::new(Reason::CredentialsInvalid, detail)));
    let (options, namespace) = (&context.options, user.namespace().unwrap_or_default());
    let allowed = &options.default_credentials_namespaces;
    let is_from_install = name.is_empty();
    let SecretName { namespace, name } = match &options.default_credentials {
        _ if !is_from_install => SecretName { namespace, name: name.into() },
        None => {
            return invalid(
                "set the PveCluster's credentialsRef: no credentials were given at install".into(),
            );
        }
        Some(default) if allowed.is_empty() || allowed.contains(&namespace) => default.clone(),
        Some(_) => {
            return invalid(format!(
                "set the PveCluster's credentialsRef: the namespace {namespace} may not use the credentials given \
                 at install (--default-credentials-namespaces)"
            ));
        }
    };
    let Some(secret) = Api::<Secret>::namespaced(context.kube.clone(), &namespace).get_opt(&name).await?
    else {
        return invalid(format!(
            "there is no Secret {namespace}/{name}: create it with the keys url, token and secret"
        ));
    };
    match from_secret(&secret) {
        Ok(credentials) => Ok(context.datacenters().connect(credentials).await.map_err(State::from)),
        Err(_) if is_from_install && is_blank(&secret) => invalid(format!(
            "no credentials were given at install or at the last upgrade: set the PveCluster's credentialsRef, or \
             fill in the keys url, token and secret of the Secret {namespace}/{name} (`capve setup` makes a token)"
        )),
        Err(error) => invalid(format!("in the Secret {namespace}/{name}, the key {error}")),
    }
}

/// An install without the `PROXMOX_` variables leaves every key of its Secret empty.
fn is_blank(secret: &Secret) -> bool {
    let value = |key| secret.data.as_ref().and_then(|data| data.get(key));
    ["url", "token", "secret"].into_iter().filter_map(value).all(|value| value.0.trim_ascii().is_empty())
}

/// Keeps the cluster's own Secret from being deleted before it, and has `clusterctl move` take it along. It also
/// lets go of a Secret that the cluster no longer uses.
///
/// An owner reference would do for the move, but would also delete a Secret that people made and may share.
pub async fn hold(context: &Context, cluster: &mut PveCluster) -> Result<()> {
    let name = name_in(cluster).to_owned();
    if annotation(cluster, CREDENTIALS_ANNOTATION).unwrap_or_default() != name {
        release(context, cluster).await?;
        let change = json!({"metadata": {"annotations": {CREDENTIALS_ANNOTATION: name}}});
        objects::patch(&context.api(cluster), cluster, change).await?;
    }
    let api = context.api::<Secret>(cluster);
    if let Some(mut secret) = held(&api, cluster).await?.filter(|secret| !is_deleting(secret)) {
        objects::set_finalizer(&api, &mut secret, &finalizer(cluster), true).await?;
        if !secret.labels().contains_key(MOVE_LABEL) {
            objects::patch(&api, &mut secret, json!({"metadata": {"labels": {MOVE_LABEL: ""}}})).await?;
        }
    }
    Ok(())
}

pub async fn release(context: &Context, cluster: &PveCluster) -> Result<()> {
    let api = context.api::<Secret>(cluster);
    let Some(mut secret) = held(&api, cluster).await? else { return Ok(()) };
    // A request to add the finalizer may still be under way. Adding it here makes that one fail its precondition.
    if !is_deleting(&secret) {
        objects::set_finalizer(&api, &mut secret, &finalizer(cluster), true).await?;
    }
    objects::set_finalizer(&api, &mut secret, &finalizer(cluster), false).await
}

async fn held(api: &Api<Secret>, cluster: &PveCluster) -> Result<Option<Secret>> {
    match annotation(cluster, CREDENTIALS_ANNOTATION) {
        None | Some("") => Ok(None),
        Some(name) => Ok(api.get_opt(name).await?),
    }
}

fn finalizer(cluster: &PveCluster) -> String {
    secret_finalizer(&cluster.name_any())
}
