//! Writing one PveCluster's `spec.maintenance`, without undoing what another writer did meanwhile.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::edit::Mode;
use crate::{
    api::PveCluster,
    cli::management::{self, ask},
};

const FIELD_MANAGER: &str = "capve-maintenance";
const RETRY_EVERY: Duration = Duration::from_millis(100);
const RETRIES: usize = 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Management(#[from] management::Error),
    #[error("the management cluster did not keep spec.maintenance: upgrade capve there")]
    NotKept,
    #[error("its PveCluster is missing, or is of a later release: see `capve status`")]
    NoPveCluster,
}

/// Puts `host` in `mode`, and gives the mode that it was in.
pub(super) async fn set_mode(
    client: &Client,
    cluster: Option<&PveCluster>,
    host: &str,
    mode: Mode,
) -> Result<Mode, Error> {
    let cluster = cluster.ok_or(Error::NoPveCluster)?;
    let api = Api::<PveCluster>::namespaced(client.clone(), &cluster.namespace().unwrap_or_default());
    let name = cluster.name_any();
    let is_conflict = |error: &Error| matches!(error, Error::Management(management::Error::Refused(status)) if status.code == 409);
    (|| try_once(&api, &name, host, mode))
        .retry(ConstantBuilder::new().with_delay(RETRY_EVERY).with_max_times(RETRIES))
        .when(is_conflict)
        .await
}

async fn try_once(api: &Api<PveCluster>, name: &str, host: &str, mode: Mode) -> Result<Mode, Error> {
    let cluster = ask(api.get(name)).await?;
    let before = Mode::of(&cluster.spec.maintenance, host);
    if before == mode {
        return Ok(before);
    }
    let list = Some(mode.applied_to(&cluster.spec.maintenance, host)).filter(|list| !list.is_empty());
    let patch =
        json!({"metadata": {"resourceVersion": cluster.resource_version()}, "spec": {"maintenance": list}});
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
    let written = ask(api.patch(name, &params, &Patch::Merge(patch))).await?;
    // The CRD of an earlier release drops the field without an error.
    if Mode::of(&written.spec.maintenance, host) == mode { Ok(before) } else { Err(Error::NotKept) }
}
