//! What `capve adopt` prints.

use serde_json::Value;

use crate::adopt::{Goal, Objects, Plan};

pub(super) const GO_ON: &str = "Run this again to go on, or with --undo to go back.";

/// Text from objects or from Proxmox, as one line that a terminal and a YAML comment take as text. It is never cut
/// short, since it may end in a command.
pub(super) fn line(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}'), " ")
}

/// The plan as comments, so that all of it can go into Git as it is.
pub(super) fn dry_run(plan: &Plan) -> Result<String, String> {
    let mut text =
        String::from(if plan.steps.is_empty() { "# There is nothing to do.\n" } else { "# The plan:\n" });
    text.extend(
        (1..).zip(&plan.steps).map(|(number, step)| format!("# {number:>3}. {}\n", line(&step.text))),
    );
    text.extend(plan.remarks.iter().map(|remark| format!("# Note: {}.\n", line(remark))));
    if !plan.manifests.is_empty() {
        text += "#\n# In Git, these take the place of CAPMOX's objects. Also change the kind in each infrastructureRef.\n";
    }
    Ok(text + &yaml(plan.manifests.iter().cloned())?)
}

pub(super) fn yaml(objects: impl Iterator<Item = Value>) -> Result<String, String> {
    let documents = objects.map(|object| serde_saphyr::to_string(&object).map(|yaml| format!("---\n{yaml}")));
    documents.collect::<Result<_, _>>().map_err(|error| error.to_string())
}

pub(super) fn ending(goal: Goal, objects: &Objects) -> String {
    let (name, namespace) = (objects.name(), objects.namespace());
    match goal {
        Goal::Adopt if objects.old_cluster().is_some() => format!(
            "\nThe cluster {namespace}/{name} runs on capve. When all is well, remove CAPMOX's objects:\n  \
             capve adopt {name} -n {namespace} --finish"
        ),
        Goal::Adopt | Goal::Finish => {
            format!("\nThe cluster {namespace}/{name} runs on capve, and has no object of CAPMOX.")
        }
        Goal::Undo => format!("\nThe cluster {namespace}/{name} runs on CAPMOX."),
    }
}
