//! Checks a value against one of our CRDs, as the API server would under strict field validation.
//!
//! Messages never quote a string from the file: an image's URL may hold a credential.

use std::collections::{HashMap, HashSet};

use kube_cel::{CompiledSchema, ErrorKind, Validator};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::{escape, list, spelling::nearest, texts};
use crate::api::crds;

const RULES: &str = "x-kubernetes-validations";

const METADATA_FIELDS: [&str; 15] = [
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "labels",
    "managedFields",
    "name",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

pub struct Schemas {
    by_kind: HashMap<String, Value>,
    checker: Checker,
}

impl Schemas {
    pub fn new() -> Self {
        let entry = |crd: Value| {
            let mut schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
            // A CRD leaves these to the API server, which also ignores the status of an object that is applied.
            for field in ["apiVersion", "kind", "status"] {
                schema["properties"][field] = json!({});
            }
            let metadata = Map::from_iter(METADATA_FIELDS.map(|field| (field.to_owned(), json!({}))));
            schema["properties"]["metadata"] = json!({ "type": "object", "properties": metadata });
            Some((crd["spec"]["names"]["kind"].as_str()?.to_owned(), schema))
        };
        let checker =
            Checker { validator: Validator::new(), rules: HashMap::new(), patterns: HashMap::new() };
        Self { by_kind: crds::all().into_iter().filter_map(entry).collect(), checker }
    }

    /// What is wrong with an object, each as a field and a problem. Nothing, if its kind is not ours.
    pub fn check_object(&mut self, object: &Value) -> Vec<String> {
        let schema = object["kind"].as_str().and_then(|kind| self.by_kind.get(kind));
        schema.map(|schema| self.checker.check(schema, object, "")).unwrap_or_default()
    }

    /// What is wrong with `spec` as the spec of one of our kinds. `path` says where in its object it is.
    pub fn check_spec(&mut self, kind: &str, spec: &Value, path: &str) -> Vec<String> {
        self.checker.check(&self.by_kind[kind]["properties"]["spec"], spec, path)
    }
}

/// Rules and patterns are compiled when they are first needed, since most manifests use few of them.
struct Checker {
    validator: Validator,
    rules: HashMap<String, CompiledSchema>,
    patterns: HashMap<String, Option<Regex>>,
}

impl Checker {
    fn check(&mut self, schema: &Value, value: &Value, path: &str) -> Vec<String> {
        if let Some(problem) = type_problem(schema, value).or_else(|| self.limit_problem(schema, value)) {
            return vec![format!("{path} {problem}")];
        }
        let inside = match value {
            Value::Object(fields) => self.check_fields(schema, fields, path),
            Value::Array(items) => {
                let check = |(at, item)| self.check(&schema["items"], item, &format!("{path}[{at}]"));
                items.iter().enumerate().flat_map(check).collect()
            }
            _ => Vec::new(),
        };
        // A rule about several fields would only repeat that one of them is misspelt.
        if !inside.is_empty() {
            return inside;
        }
        self.broken_rules(schema, value).into_iter().map(|message| format!("{path}: {message}")).collect()
    }

    fn check_fields(&mut self, schema: &Value, fields: &Map<String, Value>, path: &str) -> Vec<String> {
        let below = |field: &str| match path {
            "" => escape(field),
            _ => format!("{path}.{}", escape(field)),
        };
        let (mut problems, mut meant) = (Vec::new(), Vec::new());
        for (field, value) in fields {
            match (
                schema["properties"].get(field).or(schema.get("additionalProperties")),
                &schema["properties"],
            ) {
                (Some(schema), _) => problems.extend(self.check(schema, value, &below(field))),
                (None, Value::Object(known)) => {
                    let known = || known.keys().map(String::as_str);
                    let near = nearest(field, known());
                    meant.extend(near);
                    let mend = near.map_or_else(
                        || format!("remove it; the fields here are {}", Vec::from_iter(known()).join(", ")),
                        |near| format!("write {near}"),
                    );
                    problems.push(format!("{} is an unknown field: {mend}", below(field)));
                }
                (None, _) => {}
            }
        }
        let missing =
            texts(&schema["required"]).filter(|name| !fields.contains_key(*name) && !meant.contains(name));
        problems.extend(missing.map(|name| format!("{} is required", below(name))));
        problems
    }

    fn limit_problem(&mut self, schema: &Value, value: &Value) -> Option<String> {
        let beyond = |amount: f64, [least, most]: [&str; 2], unit: &str| {
            let (least, most) = (schema[least].as_f64(), schema[most].as_f64());
            let is_within =
                least.is_none_or(|least| amount >= least) && most.is_none_or(|most| amount <= most);
            let limits = match (least, most) {
                (Some(least), Some(most)) => format!("from {least} to {most}"),
                (Some(least), None) => format!("at least {least}"),
                (None, most) => format!("at most {}", most?),
            };
            let or_omit = if amount == 0.0 { ", or be left out" } else { "" };
            (!is_within).then(|| format!("must be {limits}{unit}{or_omit}; it is {amount}"))
        };
        match value {
            Value::Number(number) => beyond(number.as_f64()?, ["minimum", "maximum"], ""),
            Value::Array(items) => beyond(items.len() as f64, ["minItems", "maxItems"], " items long")
                .or_else(|| repeated_key(schema, items)),
            Value::String(text) => {
                let choices = Vec::from_iter(texts(&schema["enum"]));
                if !choices.is_empty() && !choices.contains(&text.as_str()) {
                    return Some(format!("must be one of {}, in that letter case", choices.join(", ")));
                }
                beyond(text.chars().count() as f64, ["minLength", "maxLength"], " characters long").or_else(
                    || {
                        let pattern = schema["pattern"].as_str()?;
                        let regex =
                            self.patterns.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).ok());
                        (!regex.as_ref()?.is_match(text)).then(|| format!("must match {pattern}"))
                    },
                )
            }
            _ => None,
        }
    }

    /// The message of each CEL rule of `schema` itself that `value` breaks.
    fn broken_rules(&mut self, schema: &Value, value: &Value) -> Vec<String> {
        let mut messages = Vec::new();
        for rule in list(&schema[RULES]) {
            // A rule that compares with the stored object does not apply to a new one.
            let Some(text) = rule["rule"].as_str().filter(|text| !text.contains("oldSelf")) else { continue };
            let compile = || kube_cel::compile_schema(&json!({ RULES: [rule] }));
            let compiled = self.rules.entry(text.into()).or_insert_with(compile);
            let errors = self.validator.validate_compiled(compiled, value, None).err();
            let errors = errors.into_iter().flat_map(|errors| errors.into_vec());
            messages.extend(
                errors.filter(|error| error.kind == ErrorKind::ValidationFailure).map(|error| error.message),
            );
        }
        messages
    }
}

fn type_problem(schema: &Value, value: &Value) -> Option<String> {
    let (fits, wanted) = match schema["type"].as_str()? {
        "object" => (value.is_object(), "a map of fields"),
        "array" => (value.is_array(), "a list, such as [a, b]"),
        "string" => (value.is_string(), "text; put a number, yes or no in quotes"),
        "integer" => (value.is_i64() || value.is_u64(), "a whole number, without quotes"),
        "boolean" => (value.is_boolean(), "true or false, without quotes"),
        _ => return None,
    };
    (!fits).then(|| format!("must be {wanted}"))
}

fn repeated_key(schema: &Value, items: &[Value]) -> Option<String> {
    let key = texts(&schema["x-kubernetes-list-map-keys"]).next()?;
    let mut seen = HashSet::new();
    let is_unique = items.iter().filter_map(|item| item[key].as_str()).all(|name| seen.insert(name));
    (!is_unique).then(|| format!("has one {key} twice: give each item its own"))
}
