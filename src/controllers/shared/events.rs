//! Kubernetes Events. Each is also a line in the log, and failing to publish one never ends a pass.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Client, Resource,
    runtime::events::{Event, EventType, Recorder},
};
use sha2::{Digest, Sha256};
use tracing::{debug, info, warn};

use super::{Error, Result, objects::MANAGER};
use crate::api::{
    ConditionType, Reason,
    conditions::{find, one_line},
};

pub struct Events {
    kube: Client,
    warnings: Recorder,
}

impl Events {
    pub fn new(kube: Client) -> Self {
        Self { warnings: Recorder::new(kube.clone(), MANAGER.into()), kube }
    }

    pub async fn normal(&self, object: &impl Resource<DynamicType = ()>, reason: &str, note: &str) {
        info!(reason, "{}", one_line(note));
        self.publish(object, EventType::Normal, reason, note).await;
    }

    pub async fn warning(&self, object: &impl Resource<DynamicType = ()>, reason: &str, note: &str) {
        warn!(reason, "{}", one_line(note));
        self.publish(object, EventType::Warning, reason, note).await;
    }

    /// Publishes the error of a step that status cannot show, and hands its `result` on.
    pub async fn on_error<T>(
        &self,
        object: &impl Resource<DynamicType = ()>,
        result: Result<T>,
    ) -> Result<T> {
        if let Some(state) = result.as_ref().err().and_then(Error::state) {
            self.warning(object, state.reason.into(), &state.message()).await;
        }
        result
    }

    /// Publishes a condition that has a new reason, or a new message for the same trouble.
    pub async fn condition(
        &self,
        object: &impl Resource<DynamicType = ()>,
        kind: ConditionType,
        old: &[Condition],
        new: &[Condition],
    ) {
        let (old, Some(new)) = (find(old, kind), find(new, kind)) else { return };
        let is_trouble = new.reason.parse().is_ok_and(Reason::is_trouble);
        let note =
            if new.message.is_empty() { format!("{kind} is {}", new.status) } else { new.message.clone() };
        match old.filter(|old| old.reason == new.reason) {
            Some(old) if !is_trouble || old.message == new.message => {}
            _ if is_trouble => self.warning(object, &new.reason, &note).await,
            _ => self.normal(object, &new.reason, &note).await,
        }
    }

    async fn publish(
        &self,
        object: &impl Resource<DynamicType = ()>,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        let note = one_line(note);
        // The recorder merges Events that differ only in their note, and would keep the first one's words.
        let action = format!("Report-{}", hex::encode(&Sha256::digest(&note)[..4]));
        let event = Event { type_, reason: reason.into(), note: Some(note), action, secondary: None };
        let mut regarding = object.object_ref(&());
        regarding.resource_version = None;
        // A recorder keeps each Event for minutes to count its repeats, and scans them all for each new one.
        // Only warnings repeat, and a thousand new machines' other Events would cost megabytes.
        let recorder = match type_ {
            EventType::Warning => self.warnings.clone(),
            EventType::Normal => Recorder::new(self.kube.clone(), MANAGER.into()),
        };
        if let Err(error) = recorder.publish(&event, &regarding).await {
            debug!(%error, "could not publish an Event");
        }
    }
}
