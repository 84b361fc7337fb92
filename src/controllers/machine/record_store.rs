//! Storing the record in an annotation of its PveMachine.

use kube::{Api, ResourceExt};
use serde_json::json;

use crate::{
    api::{CREDENTIALS_ANNOTATION, FINALIZER, HOST_LABEL, PveMachine, RECORD_ANNOTATION},
    capi,
    controllers::shared::{
        Context, Error, Result,
        objects::{self, annotation, has_code, has_finalizer},
    },
    vm::{Record, RecordStore},
};

/// How often a write is tried when others keep changing other parts of the object.
const TRIES: usize = 4;

pub struct AnnotationStore<'a> {
    context: &'a Context,
    api: Api<PveMachine>,
    machine: &'a mut PveMachine,
    secret: &'a str,
}

impl<'a> AnnotationStore<'a> {
    pub fn new(context: &'a Context, machine: &'a mut PveMachine, secret: &'a str) -> Self {
        Self { context, api: context.api(machine), machine, secret }
    }

    /// Whether `live` differs from what we read only in ways that leave the pass valid, as Cluster API's
    /// labels and owner references do. Giving up then would lose the task that we have just started.
    fn is_still_ours(&self, live: &PveMachine) -> bool {
        live.uid() == self.machine.uid()
            && annotation(live, RECORD_ANNOTATION) == annotation(self.machine, RECORD_ANNOTATION)
            && has_finalizer(live, FINALIZER)
            && !capi::is_paused(live, None)
    }
}

impl RecordStore for AnnotationStore<'_> {
    type Error = Error;

    async fn save(&mut self, record: &Record) -> Result<()> {
        let stored = annotation(self.machine, RECORD_ANNOTATION);
        // Nothing is stored until a VM is placed, so that a machine whose record was lost keeps searching for its VM.
        if stored.is_none() && record.vm.is_none() {
            return Ok(());
        }
        let text = record.encode();
        let host = record.vm.as_ref().map(|attempt| capi::label_value(attempt.at.host.as_str()));
        if stored == Some(&text) && self.machine.labels().get(HOST_LABEL) == host.as_ref() {
            return Ok(());
        }
        // The providerID is set this early so that Cluster API can find and drain a half-joined Node.
        let change = json!({
            "metadata": {
                "annotations": {RECORD_ANNOTATION: text, CREDENTIALS_ANNOTATION: self.secret},
                "labels": {HOST_LABEL: host},
            },
            "spec": {"providerID": record.provider_id()},
        });
        for _ in 0..TRIES {
            match objects::patch(&self.api, self.machine, change.clone()).await {
                Err(error) if has_code(&error, 409) => {}
                result => return Ok(result?),
            }
            let live = self.api.get(&self.machine.name_any()).await?;
            if !self.is_still_ours(&live) {
                break;
            }
            *self.machine = live;
        }
        Err(Error::Superseded)
    }

    async fn warn(&mut self, warning: &str) {
        self.context.events.warning(self.machine, "ProxmoxWarning", warning).await;
    }
}
