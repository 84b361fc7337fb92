//! Keeping a machine in step with its PveMachineTemplate, as [`crate::inheritance`] decides.

use crate::{
    api::{PveMachine, PveMachineTemplate},
    capi::CLONED_FROM_ANNOTATION,
    controllers::shared::{
        Context, Result,
        caches::beside,
        objects::{self, annotation},
    },
    inheritance::Update,
};

pub async fn follow(context: &Context, machine: &mut PveMachine) -> Result<()> {
    // A pool keeps its own members in step, and they have no template.
    let Some(name) = annotation(machine, CLONED_FROM_ANNOTATION) else { return Ok(()) };
    let update = |template: Option<&PveMachineTemplate>| {
        Update::of(machine, template.map(|template| &template.spec.template.spec.settings))
    };
    if update(beside(&context.caches.pve_machine_templates, machine, name).as_deref()).is_none() {
        return Ok(());
    }
    // The cache may be behind the template that the machine was cloned from.
    let template = context.api::<PveMachineTemplate>(machine).get_opt(name).await?;
    let Some(update) = update(template.as_ref()) else { return Ok(()) };
    match objects::patch(&context.api(machine), machine, update.patch()).await {
        // The CRD checks what an annotation says. A slip in one must not keep the machine from its VM.
        Err(kube::Error::Api(refusal)) if refusal.code == 422 => {
            let note = format!("mend the annotation that sets this: {}", refusal.message);
            context.events.warning(machine, "GroupSettingRefused", &note).await;
        }
        Err(error) => return Err(error.into()),
        Ok(()) => {
            if let Some(summary) = update.summary() {
                context
                    .events
                    .normal(machine, "GroupSettingChanged", &format!("{summary}, as for its group"))
                    .await;
            }
        }
    }
    Ok(())
}
