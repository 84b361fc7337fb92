//! Files that are generated and committed must be current.

use std::{env, fmt::Write, fs, path::Path};

use serde_json::Value;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_api_reference_is_current() {
    let (path, reference) = (root().join("docs/api.md"), api_reference());
    if env::var_os("UPDATE_CRDS").is_some() {
        fs::write(&path, &reference).unwrap();
    }
    assert!(
        fs::read_to_string(path).is_ok_and(|stored| stored == reference),
        "docs/api.md is stale: run `make crds`"
    );
}

/// Fields that hold a spec which has a table of its own.
const EMBEDDED: [(&str, &str); 5] = [
    ("PveCluster spec.loadBalancer.machine", "PveMachine"),
    ("PveMachinePool spec.template", "PveMachine"),
    ("PveClusterTemplate spec.template.spec", "PveCluster"),
    ("PveMachineTemplate spec.template.spec", "PveMachine"),
    ("PveMachinePoolTemplate spec.template.spec", "PveMachinePool"),
];

fn api_reference() -> String {
    let mut page = String::from(
        "# API reference\n\n<!-- Generated from the CRDs by `make crds`. -->\n\n\
         All kinds are namespaced, in `infrastructure.cluster.x-k8s.io/v1alpha1`. A host is a Proxmox node.\n\
         A required field is required only where its parent is given. `kubectl explain` shows the same text.\n",
    );
    for crd in capve::api::crds::all() {
        let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        writeln!(page, "\n## {kind}\n\n{}", description(schema)).unwrap();
        for part in ["spec", "status"] {
            if let Some(schema) = schema["properties"].get(part) {
                page.push_str("\n| Field | Type | Description |\n|---|---|---|\n");
                rows(&mut page, kind, part, schema);
            }
        }
    }
    page
}

fn rows(page: &mut String, kind: &str, path: &str, object: &Value) {
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        let embedded = EMBEDDED.iter().find(|(place, _)| *place == format!("{kind} {path}"));
        let mut type_ = match embedded {
            Some((_, kind)) => format!("[{kind}](#{}) spec", kind.to_lowercase()),
            None => type_name(field),
        };
        if object["required"].as_array().is_some_and(|required| required.iter().any(|field| field == name)) {
            type_.push_str(", required");
        }
        writeln!(page, "| `{path}` | {type_} | {} |", description(field)).unwrap();
        match field.get("items") {
            // Conditions have the shape that they have everywhere in Kubernetes.
            _ if embedded.is_some() || name == "conditions" => {}
            Some(item) => rows(page, kind, &format!("{path}[]"), item),
            None => rows(page, kind, &path, field),
        }
    }
}

fn type_name(field: &Value) -> String {
    if let Some(values) = field["enum"].as_array() {
        let values: Vec<_> =
            values.iter().filter_map(Value::as_str).map(|value| format!("`{value}`")).collect();
        return values.join(" or ");
    }
    let name = match field["type"].as_str() {
        Some("array") => format!("list of {}", type_name(&field["items"])),
        Some("object") if field.get("additionalProperties").is_some() => "map".to_owned(),
        name => name.unwrap_or("quantity").to_owned(),
    };
    match (field["minimum"].as_f64(), field["maximum"].as_f64(), field["maxItems"].as_u64()) {
        (Some(minimum), Some(maximum), _) => format!("{name}, {minimum} to {maximum}"),
        (_, _, Some(most)) => format!("{name}, at most {most}"),
        _ => name,
    }
}

fn description(field: &Value) -> String {
    field["description"].as_str().unwrap_or_default().replace('\n', " ").replace('|', r"\|")
}
