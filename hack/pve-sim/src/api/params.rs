//! The parameters that a call takes, and their verification.

use std::collections::BTreeMap;

use crate::Version;
use crate::error::{ApiError, ApiResult};

pub(super) type Values = BTreeMap<String, Vec<String>>;
type Format = fn(&str) -> Result<(), String>;

pub(super) const UNKNOWN: &str =
    "property is not defined in schema and the schema does not allow additional properties";
pub(super) const MISSING: &str = "property is missing and it is not optional";

#[derive(Clone, Debug)]
pub(crate) struct Param {
    pub name: &'static str,
    /// Its JSON Schema type.
    pub kind: &'static str,
    pub required: bool,
    /// For `net0` to `net31` the name is `net` and this is 32.
    pub indexes: Option<u32>,
    pub minimum: Option<i64>,
    pub maximum: Option<i64>,
    pub max_length: Option<usize>,
    pub choices: Vec<&'static str>,
    pub since: Version,
    /// It is known only together with one of these values of `type`. Empty means always.
    types: &'static [&'static str],
    format: Option<Format>,
}

fn typed(name: &'static str, kind: &'static str) -> Param {
    Param {
        name,
        kind,
        required: false,
        indexes: None,
        minimum: None,
        maximum: None,
        max_length: None,
        choices: Vec::new(),
        since: Version::V8Early,
        types: &[],
        format: None,
    }
}

pub(super) fn string(name: &'static str) -> Param {
    typed(name, "string")
}

pub(super) fn boolean(name: &'static str) -> Param {
    typed(name, "boolean")
}

pub(super) fn integer(name: &'static str) -> Param {
    typed(name, "integer")
}

pub(super) fn number(name: &'static str) -> Param {
    typed(name, "number")
}

pub(super) fn array(name: &'static str) -> Param {
    typed(name, "array")
}

pub(super) fn vmid(name: &'static str) -> Param {
    integer(name).min(100).max(999_999_999).format(super::formats::vmid)
}

/// The choices are separated by spaces.
pub(super) fn choice(name: &'static str, choices: &'static str) -> Param {
    Param { choices: choices.split_whitespace().collect(), ..string(name) }
}

impl Param {
    pub(super) fn required(self) -> Self {
        Self { required: true, ..self }
    }

    pub(super) fn indexed(self, count: u32) -> Self {
        Self { indexes: Some(count), ..self }
    }

    pub(super) fn min(self, minimum: i64) -> Self {
        Self { minimum: Some(minimum), ..self }
    }

    pub(super) fn max(self, maximum: i64) -> Self {
        Self { maximum: Some(maximum), ..self }
    }

    pub(super) fn length(self, characters: usize) -> Self {
        Self { max_length: Some(characters), ..self }
    }

    pub(super) fn since(self, since: Version) -> Self {
        Self { since, ..self }
    }

    pub(super) fn for_types(self, types: &'static [&'static str]) -> Self {
        Self { types, ..self }
    }

    pub(super) fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    pub(super) fn is_called(&self, name: &str) -> bool {
        match self.indexes {
            None => name == self.name,
            Some(count) => name
                .strip_prefix(self.name)
                .is_some_and(|index| index.parse().is_ok_and(|n: u32| n < count && n.to_string() == index)),
        }
    }

    fn check(&self, values: &[String]) -> Result<(), String> {
        let mistyped = |got: &str| Err(format!("type check ('{}') failed - got '{got}'", self.kind));
        let value = match values {
            _ if self.kind == "array" => return Ok(()),
            [value] => value,
            _ => return mistyped("ARRAY"),
        };
        let numeric = match self.kind {
            "boolean" if value != "0" && value != "1" => return mistyped(value),
            "integer" if value.parse::<i64>().is_err() => return mistyped(value),
            "number" if !value.parse().is_ok_and(f64::is_finite) => return mistyped(value),
            _ => value.parse::<f64>().unwrap_or_default(),
        };
        self.format.map_or(Ok(()), |format| format(value))?;
        if let Some(minimum) = self.minimum.filter(|minimum| numeric < *minimum as f64) {
            return Err(format!("value must have a minimum value of {minimum}"));
        }
        if let Some(maximum) = self.maximum.filter(|maximum| numeric > *maximum as f64) {
            return Err(format!("value must have a maximum value of {maximum}"));
        }
        if let Some(length) = self.max_length.filter(|length| value.chars().count() > *length) {
            return Err(format!("value may only be {length} characters long"));
        }
        if !self.choices.is_empty() && !self.choices.contains(&value.as_str()) {
            let choices = self.choices.join(", ");
            return Err(format!("value '{value}' does not have a value in the enumeration '{choices}'"));
        }
        Ok(())
    }
}

pub(super) fn verify(table: &[Param], values: &Values, version: Version) -> ApiResult<()> {
    let kind = values.get("type").and_then(|kinds| kinds.first()).map_or("", String::as_str);
    let known = || {
        table
            .iter()
            .filter(|param| param.since <= version && (param.types.is_empty() || param.types.contains(&kind)))
    };
    let missing = known().filter(|param| param.required && !values.contains_key(param.name));
    let mut errors: BTreeMap<String, String> =
        missing.map(|param| (param.name.into(), MISSING.into())).collect();
    for (name, values) in values {
        let param = known().find(|param| param.is_called(name));
        if let Err(text) = param.map_or_else(|| Err(UNKNOWN.into()), |param| param.check(values)) {
            // Proxmox names a key of a property string after the parameter that holds it.
            errors
                .insert(name.clone(), text.replacen("format error\n", &format!("format error\n{name}."), 1));
        }
    }
    if errors.is_empty() { Ok(()) } else { Err(ApiError::parameters(errors)) }
}
