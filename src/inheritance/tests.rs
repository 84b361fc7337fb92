use serde_json::from_value;

use super::*;

const ON_FAILURE: &str = FIELDS[0].1;

/// A machine that has a VM, and that no release has annotated.
fn machine(mut spec: Value) -> Value {
    (spec["source"], spec["providerID"]) = (json!({}), json!("proxmox://x"));
    json!({"metadata": {"generation": 2}, "spec": spec})
}

/// Brings the machine in step, and shows that once is enough. `group` is null for a template that is gone.
fn follow(machine: &mut Value, group: &Value) {
    let group: Option<Settings> = from_value(group.clone()).unwrap();
    let update = |machine: &Value| Update::of(&from_value(machine.clone()).unwrap(), group.as_ref());
    if let Some(update) = update(machine) {
        json_patch::merge(machine, &update.patch());
    }
    assert_eq!(update(machine), None);
}

#[test]
fn a_machine_follows_its_group_unless_a_person_has_set_its_value() {
    enum Edit {
        Template(Option<&'static str>),
        Machine(Option<&'static str>),
        Annotation(Option<&'static str>),
        TemplateDeleted,
    }
    use Edit::*;
    let (keep, replace) = (Some("Keep"), Some("Replace"));
    for (case, edits, expected) in [
        ("set", vec![Template(keep)], keep),
        ("changed", vec![Template(keep), Template(replace)], replace),
        ("removed", vec![Template(keep), Template(None)], None),
        ("its own", vec![Machine(keep), Template(replace)], keep),
        ("its own over an inherited one", vec![Template(keep), Machine(replace)], replace),
        (
            "its own, which the group has for a while",
            vec![Machine(keep), Template(keep), Template(None)],
            keep,
        ),
        ("its own, removed", vec![Template(keep), Machine(replace), Machine(None)], keep),
        ("annotated", vec![Template(replace), Annotation(Some(" Keep\n"))], keep),
        ("no longer annotated", vec![Template(replace), Annotation(keep), Annotation(None)], replace),
        ("its own, and annotated", vec![Machine(replace), Annotation(keep)], replace),
        ("no template", vec![Template(keep), TemplateDeleted], keep),
        ("no template, but annotated", vec![TemplateDeleted, Annotation(keep)], keep),
    ] {
        let (mut machine, mut group) = (machine(json!({})), json!({}));
        for edit in edits {
            match edit {
                Template(value) => group["onFailure"] = json!(value),
                Machine(value) => machine["spec"]["onFailure"] = json!(value),
                Annotation(value) => json_patch::merge(
                    &mut machine,
                    &json!({"metadata": {"annotations": {ON_FAILURE: value}}}),
                ),
                TemplateDeleted => group = Value::Null,
            }
            follow(&mut machine, &group);
        }
        assert_eq!(machine["spec"]["onFailure"].as_str(), expected, "{case}");
    }
}

#[test]
fn each_deadline_follows_by_itself() {
    let mut machine = machine(json!({"timeouts": {"create": "1h"}}));
    follow(
        &mut machine,
        &json!({"timeouts": {"create": "5m", "bootstrap": "40m"}, "bootstrapCheck": "None"}),
    );
    assert_eq!(machine["spec"]["timeouts"], json!({"create": "1h", "bootstrap": "40m"}));
    assert_eq!(machine["spec"]["bootstrapCheck"], "None");
}

#[test]
fn a_machine_from_an_earlier_release_has_what_equals_its_template_from_it() {
    let mut machine = machine(json!({"onFailure": "Keep", "bootstrapCheck": "None"}));
    follow(&mut machine, &json!({"onFailure": "Keep", "bootstrapCheck": "Required"}));
    follow(&mut machine, &json!({}));
    assert_eq!(
        [&machine["spec"]["onFailure"], &machine["spec"]["bootstrapCheck"]],
        [&Value::Null, &json!("None")]
    );
}

#[test]
fn a_machine_that_was_cloned_just_before_an_edit_follows_it() {
    let mut machine = json!({"metadata": {"generation": 1}, "spec": {"source": {}, "onFailure": "Replace"}});
    follow(&mut machine, &json!({"onFailure": "Keep"}));
    assert_eq!(machine["spec"]["onFailure"], "Keep");
}

#[test]
fn nothing_is_written_where_there_is_nothing_to_inherit() {
    let update = |spec, group: Option<&Settings>| Update::of(&from_value(machine(spec)).unwrap(), group);
    assert_eq!(update(json!({}), Some(&Settings::default())), None);
    assert_eq!(update(json!({"onFailure": "Keep"}), None), None);
}

#[test]
fn every_deadline_is_among_the_fields() {
    let schema = json!(schemars::schema_for!(crate::api::machine::Timeouts));
    for name in schema["properties"].as_object().unwrap().keys() {
        assert!(FIELDS.iter().any(|(field, _)| *field == format!("timeouts.{name}")), "{name}");
    }
}
