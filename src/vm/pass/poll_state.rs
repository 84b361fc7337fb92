//! What is kept of a machine in memory between passes. It only sets the pace of calls, so a restart may lose it.

use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::search::Search;
use crate::{
    proxmox::{GuestInterface, Result},
    vm::plan::Pace,
};

#[derive(Default)]
pub struct PollState {
    pub(crate) pace: Pace,
    pub(super) first_contact: Option<FirstContact>,
    pub(super) search: Search,
}

/// A call to a guest that has not answered yet. It may queue for a minute, so it runs beside the passes.
pub(super) struct FirstContact {
    pub answer: oneshot::Receiver<Result<Vec<GuestInterface>>>,
    pub _task: AbortOnDropHandle<()>,
}
