//! Carrying out one step.

use std::time::Duration;

use kube::api::{DeleteParams, Patch, PatchParams, ValidationDirective};
use tokio::time::{Instant, sleep, timeout};

use super::read::Reader;
use crate::{
    adopt::{Action, Object, Wait},
    cli::{
        ask::Stop,
        management::{self, ask},
        store::{Store, kind_of},
    },
    datacenter::Vm,
    proxmox::{Client, ErrorKind, Params, TaskState},
};

const FIELD_MANAGER: &str = "capve-adopt";
const POLL_EVERY: Duration = Duration::from_millis(200);

pub(super) enum Outcome {
    Done,
    /// What the step was planned from has changed, and nothing was written.
    Outdated,
}

/// Makes a step's write to Kubernetes, if it has one. In a dry run the API server only checks it, webhooks included.
pub(super) async fn write(
    store: &Store,
    action: &Action,
    dry_run: bool,
) -> Result<Outcome, management::Error> {
    let api = |object: &Object| store.api(kind_of(object));
    let params = PatchParams {
        dry_run,
        field_manager: Some(FIELD_MANAGER.into()),
        // An older CRD would drop a field that it does not know.
        field_validation: Some(ValidationDirective::Strict),
        force: false,
    };
    let written = match action {
        Action::Create(new) => {
            ask(api(new).patch(new.name(), &params, &Patch::Apply(&new.0))).await.map(drop)
        }
        Action::Patch(object, patch) => {
            ask(api(object).patch(object.name(), &params, &Patch::Merge(patch))).await.map(drop)
        }
        Action::PatchStatus(object, patch) if !dry_run => {
            ask(api(object).patch_status(object.name(), &params, &Patch::Merge(patch))).await.map(drop)
        }
        Action::Delete(object) => {
            // CAPMOX's objects may own things that no plan knows of, such as a Secret that the cluster once used.
            let how = if object.kind().starts_with("Proxmox") {
                DeleteParams::orphan()
            } else {
                DeleteParams::background()
            };
            ask(api(object).delete(object.name(), &DeleteParams { dry_run, ..how })).await.map(drop)
        }
        Action::PatchStatus(..) | Action::SetNotes(..) | Action::Wait(_) => Ok(()),
    };
    match written {
        Err(management::Error::Refused(status)) if matches!(status.code, 404 | 409) => Ok(Outcome::Outdated),
        written => written.map(|()| Outcome::Done),
    }
}

pub(super) async fn set_notes(
    client: &Client,
    vm: &Vm,
    notes: &str,
    patience: Duration,
) -> Result<Outcome, Stop> {
    let change = if notes.is_empty() { ("delete", "description") } else { ("description", notes) };
    let digest = vm.config.get("digest").map(|digest| ("digest", digest));
    let params: Params =
        [change].into_iter().chain(digest).map(|(key, value)| (key.into(), value.into())).collect();
    let written = async {
        let Some(task) = client.configure(&vm.at, &params).await? else { return Ok(()) };
        loop {
            match client.task(&task).await? {
                TaskState::Running => sleep(POLL_EVERY).await,
                TaskState::Failed(error) => return Err(error),
                _ => return Ok(()),
            }
        }
    };
    let late = |_| format!("Proxmox's task has not ended after {} s", patience.as_secs());
    match timeout(patience, written).await.map_err(late)? {
        Err(error) if error.kind == ErrorKind::Busy => Ok(Outcome::Outdated),
        written => Ok(written.map(|()| Outcome::Done)?),
    }
}

pub(super) async fn wait(reader: &Reader, wait: Wait, patience: Duration) -> Result<(), Stop> {
    let start = Instant::now();
    while let Some(pending) = wait.pending(&reader.objects().await?) {
        if start.elapsed() >= patience {
            return Err(format!("after {} s, {pending}", patience.as_secs()).into());
        }
        sleep(POLL_EVERY.max(start.elapsed() / 10)).await;
    }
    Ok(())
}
