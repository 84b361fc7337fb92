//! Proxmox's JSON types follow Perl's: any scalar may come as a number, a string or a boolean.

use std::str::FromStr;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub fn to_text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(u8::from(flag).to_string()),
        _ => None,
    }
}

pub fn is_on(text: &str) -> bool {
    matches!(text.to_ascii_lowercase().as_str(), "1" | "true" | "yes" | "on")
}

pub fn text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(to_text(Value::deserialize(input)?).filter(|text| !text.is_empty()))
}

pub fn number<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    Ok(text(input)?.and_then(|text| text.parse::<f64>().ok()).map(|number| number as u64))
}

/// A value that does not parse counts as absent, so that it does not hide the rest of the reply.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr>(input: D) -> Result<Option<T>, D::Error> {
    Ok(text(input)?.and_then(|text| text.parse().ok()))
}

pub fn flag<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    Ok(text(input)?.is_some_and(|text| is_on(&text)))
}

/// The items of a list such as `tags` or `content`.
pub fn split_list(text: &str) -> Vec<String> {
    text.split([';', ',', ' ']).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}
