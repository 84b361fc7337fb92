//! Checks requests against Proxmox's published API schema, which is not part of this repository.
//!
//! It shares nothing with the simulator's own tables, so that each is a check on the other.

use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use serde_json::{Map, Value};

use crate::{Call, Sim, Version};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Conformance {
    Checked {
        calls: usize,
        violations: Vec<String>,
    },
    /// Nothing was checked, for want of this file.
    SchemaAbsent(PathBuf),
}

/// Path, then method, then the call's description.
pub(crate) type Schema = Map<String, Value>;

fn schema_file(version: Version) -> PathBuf {
    let beside_repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    beside_repository.join(format!("reference/pve-api-{}.json", version.major()))
}

pub(crate) fn schema(version: Version) -> Option<&'static Result<Schema, String>> {
    static SCHEMAS: [OnceLock<Option<Result<Schema, String>>>; 2] = [const { OnceLock::new() }; 2];
    let load = || {
        let bytes = std::fs::read(schema_file(version)).ok()?;
        Some(serde_json::from_slice(&bytes).map_err(|error| format!("the schema is not valid: {error}")))
    };
    SCHEMAS[usize::from(version.major() == 9)].get_or_init(load).as_ref()
}

/// Checks paths, methods, and the names, presence, types and limits of parameters.
pub fn check_conformance(version: Version, calls: &[Call]) -> Conformance {
    let violations = match schema(version) {
        None => return Conformance::SchemaAbsent(schema_file(version)),
        Some(Err(error)) => vec![error.clone()],
        Some(Ok(schema)) => {
            let of = |call: &Call| {
                let name = format!("{} {}", call.method, call.path);
                violations(schema, call).into_iter().map(move |text| format!("{name}: {text}"))
            };
            calls.iter().flat_map(of).collect()
        }
    };
    Conformance::Checked { calls: calls.len(), violations }
}

impl Sim {
    /// Panics if a request so far breaks the schema. Says so, and passes, if the schema is absent.
    #[track_caller]
    pub fn assert_conforms(&self) {
        match check_conformance(self.version(), &self.calls()) {
            Conformance::SchemaAbsent(file) => {
                static SAID: Once = Once::new();
                // Past the test harness, which would hide it from a test that passes.
                SAID.call_once(|| {
                    drop(writeln!(
                        stderr(),
                        "requests are not checked against Proxmox's schema: no {}",
                        file.display()
                    ))
                });
            }
            Conformance::Checked { violations, .. } => {
                assert!(violations.is_empty(), "requests break Proxmox's schema:\n{}", violations.join("\n"));
            }
        }
    }
}

/// Whether a path is in a part of the API that the copy of the schema leaves out.
pub(crate) fn is_left_out(schema: &Schema, path: &str) -> bool {
    let lacks = |part: &str| !schema.keys().any(|known| known.starts_with(part));
    ["/cluster/backup", "/cluster/firewall"].iter().any(|part| path.starts_with(part) && lacks(part))
}

fn fits(template: &str, path: &str) -> bool {
    let depth = if template.ends_with("{volume}") || template.ends_with("{cidr}") {
        template.split('/').count()
    } else {
        usize::MAX
    };
    let mut given = path.splitn(depth, '/');
    template
        .split('/')
        .all(|wanted| given.next().is_some_and(|given| given == wanted || wanted.starts_with('{')))
        && given.next().is_none()
}

fn violations(schema: &Schema, call: &Call) -> Vec<String> {
    if call.route.is_some_and(|route| is_left_out(schema, route)) {
        return Vec::new();
    }
    let fitting = |template: &&str| fits(template, &call.path);
    let template = call.route.filter(fitting).or_else(|| schema.keys().map(String::as_str).find(fitting));
    let Some((template, methods)) = template.and_then(|template| schema.get_key_value(template)) else {
        return vec!["no such path".into()];
    };
    let Some(method) = methods.get(&call.method) else { return vec!["no such method".into()] };
    let properties = &method["parameters"]["properties"];

    let in_path = template.split('/').zip(call.path.split('/'));
    let in_path =
        in_path.filter_map(|(wanted, given)| Some((wanted.strip_prefix('{')?.strip_suffix('}')?, given)));
    let others =
        call.params.iter().flat_map(|(name, values)| values.iter().map(move |value| (&**name, &**value)));
    let given: Vec<(&str, &str)> = in_path.chain(others).collect();

    let wrong = given.iter().filter_map(|(name, value)| {
        let indexed =
            || properties.get(format!("{}[n]", name.trim_end_matches(|c: char| c.is_ascii_digit())));
        let repeated = call.params.get(*name).is_some_and(|values| values.len() > 1);
        let fault = match properties.get(name).or_else(indexed) {
            None => "is unknown",
            Some(property) if repeated && property["type"] != "array" => "is not an array",
            Some(property) => fault(property, value)?,
        };
        Some(format!("'{name}' {fault}"))
    });
    let missing = (properties.as_object().into_iter().flatten())
        .filter(|(name, property)| is_required(property) && given.iter().all(|(given, _)| given != name))
        .map(|(name, _)| format!("'{name}' is missing"));
    wrong.chain(missing).collect()
}

pub(crate) fn is_required(property: &Value) -> bool {
    limit(property, "optional") != Some(1.0)
}

/// The schema writes some of its numbers as strings.
pub(crate) fn limit(property: &Value, name: &str) -> Option<f64> {
    let value = property.get(name)?;
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

fn fault(property: &Value, value: &str) -> Option<&'static str> {
    let number = value.parse::<f64>().ok();
    Some(match property["type"].as_str()? {
        "boolean" if value != "0" && value != "1" => "is not 0 or 1",
        "integer" if value.parse::<i64>().is_err() => "is not an integer",
        "number" if number.is_none() => "is not a number",
        _ if limit(property, "minimum").zip(number).is_some_and(|(minimum, n)| n < minimum) => "is too small",
        _ if limit(property, "maximum").zip(number).is_some_and(|(maximum, n)| n > maximum) => "is too large",
        _ if limit(property, "maxLength").is_some_and(|most| value.chars().count() as f64 > most) => {
            "is too long"
        }
        _ if property["enum"]
            .as_array()
            .is_some_and(|choices| choices.iter().all(|choice| choice != value)) =>
        {
            "is not one of the choices"
        }
        _ => return None,
    })
}
