use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::api::routes::ROUTES;
use crate::conformance::{Schema, is_left_out, is_required, limit, schema};

fn published(version: Version) -> Option<&'static Schema> {
    let schema = schema(version).map(|schema| schema.as_ref().unwrap());
    if schema.is_none() {
        eprintln!("not checked: Proxmox's schema is absent");
    }
    schema
}

#[test]
fn the_parameter_tables_agree_with_the_published_schema() {
    let mut differences = Vec::new();
    for version in [Version::V8, Version::V9] {
        let Some(schema) = published(version) else { return };
        // The copy of the schema has no routes of containers.
        let is_published = |path: &str| !path.ends_with("/lxc") && !is_left_out(schema, path);
        for route in ROUTES.iter().filter(|route| route.since <= version && is_published(route.path)) {
            let call = &schema[route.path][route.method];
            // Only directories can be added, so the options and kinds of other storages are left out.
            let is_partial = route.path == "/storage";
            let mut differ =
                |text| differences.push(format!("{version:?} {} {}: {text}", route.method, route.path));
            if call.is_null() || route.protected != (limit(call, "protected") == Some(1.0)) {
                differ("absent, or not as protected".into());
            }
            let mut theirs: BTreeMap<_, _> =
                call["parameters"]["properties"].as_object().into_iter().flatten().collect();
            for ours in route.params.iter().filter(|param| param.since <= version) {
                let name = format!("{}{}", ours.name, if ours.indexes.is_some() { "[n]" } else { "" });
                let Some(property) = theirs.remove(&name) else {
                    differ(format!("{name} is not in the schema"));
                    continue;
                };
                let limits = [ours.minimum, ours.maximum, ours.max_length.map(|n| n as i64)]
                    .map(|n| n.map(|n| n as f64));
                // What is in the path is always there, even where the schema calls it optional.
                let required = is_required(property) || route.path.contains(&format!("{{{name}}}"));
                if (property["type"].as_str(), required) != (Some(ours.kind), ours.required)
                    || ["minimum", "maximum", "maxLength"].map(|name| limit(property, name)) != limits
                {
                    differ(format!("{ours:?} is {property}"));
                }
                // Drive names are checked by a format here, and 9 knows more kinds of interface.
                let choices: BTreeSet<_> =
                    property["enum"].as_array().into_iter().flatten().flat_map(Value::as_str).collect();
                let ours = BTreeSet::from_iter(ours.choices.iter().copied());
                if ours != choices
                    && !choices.contains("scsi0")
                    && !((choices.contains("fabric") || is_partial) && ours.is_subset(&choices))
                {
                    differ(format!("{name} is one of {choices:?}"));
                }
            }
            theirs.keys().filter(|_| !is_partial).for_each(|name| differ(format!("{name} is missing")));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn conformance_finds_each_kind_of_violation() {
    if published(Version::V8).is_none() {
        return;
    }
    let api = Api::instant(Version::V8);
    api.get("/nowhere").await;
    api.delete("/version").await;
    api.post(CLONE, json!({"full": "true"})).await;
    api.get(&vm("/agent/file-read?file=/a&count=1")).await;
    api.put(&vm("/config"), json!({"net3": "virtio", "cores": 0, "bios": "uefi"})).await;
    // A call that is in the schema conforms, although the simulator does not serve it.
    api.get("/cluster/options").await;
    let Conformance::Checked { calls: 6, violations } = check_conformance(Version::V8, &api.sim.calls())
    else {
        panic!()
    };
    let faults: Vec<_> = violations.iter().map(|text| text.split_once(": ").unwrap().1).collect();
    let expected = [
        "no such path",
        "no such method",
        "'full' is not 0 or 1",
        "'newid' is missing",
        "'count' is unknown",
        "'bios' is not one of the choices",
        "'cores' is too small",
    ];
    assert_eq!(faults, expected);
}
