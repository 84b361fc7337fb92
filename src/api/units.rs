//! Sizes and durations, kept as they were typed and parsed where they are used.

use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

const SIZE_MEND: &str = "must be a size above zero with a unit, such as 512Mi, 4Gi or 1Ti";
const SPAN_MEND: &str = "must be a duration above zero with a unit, such as 90s, 15m or 1h30m";

/// An amount of memory or disk. Units are binary, as in Proxmox: `4G` is `4Gi`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size(pub String);

impl Size {
    /// The size in bytes, rounded up to a whole MiB.
    pub fn bytes(&self) -> Result<u64, String> {
        let text = self.0.trim().to_ascii_lowercase();
        let (number, unit) = split_number(&text);
        let unit = unit.trim_start();
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let mib_per_unit = match unit.strip_suffix('i').unwrap_or(unit) {
            "m" => Some(1.0),
            "g" => Some(1024.0),
            "t" => Some(1024.0 * 1024.0),
            _ => None,
        };
        number
            .zip(mib_per_unit)
            .and_then(|(number, scale)| ((number * scale).ceil() as u64).checked_mul(MIB))
            .filter(|bytes| *bytes > 0)
            .ok_or_else(|| format!("{SIZE_MEND}, not {:?}", self.0))
    }
}

/// A length of time, such as `15m` or `1h30m`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span(pub String);

impl Span {
    pub fn duration(&self) -> Result<Duration, String> {
        seconds(&self.0.to_ascii_lowercase())
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .filter(|duration| !duration.is_zero())
            .ok_or_else(|| format!("{SPAN_MEND}, not {:?}", self.0))
    }
}

fn seconds(text: &str) -> Option<f64> {
    text.trim()
        .split_inclusive(['h', 'm', 's'])
        .map(|part| match split_number(part.trim_start()) {
            (number, "h") => Some(number? * 3600.0),
            (number, "m") => Some(number? * 60.0),
            (number, "s") => number,
            _ => None,
        })
        .sum()
}

fn split_number(text: &str) -> (Option<f64>, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (text[..end].parse().ok(), &text[end..])
}

/// `bytes` for a message: `512Mi`, `4Gi`, `7.8Gi`.
pub fn show_size(bytes: u64) -> String {
    match bytes {
        _ if bytes.is_multiple_of(GIB) => format!("{}Gi", bytes / GIB),
        _ if bytes < GIB => format!("{}Mi", bytes / MIB),
        _ => format!("{:.1}Gi", bytes as f64 / GIB as f64),
    }
}

/// `duration` for a message: `90s`, `15m`.
pub fn show_duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds if seconds >= 60 && seconds.is_multiple_of(60) => format!("{}m", seconds / 60),
        seconds => format!("{seconds}s"),
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        above_zero(r"^\s*[0-9]{1,7}([.][0-9]+)?\s*[mgt]i?b?\s*$", SIZE_MEND)
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        above_zero(r"^(\s*[0-9]{1,6}([.][0-9]+)?[hms])+\s*$", SPAN_MEND)
    }
}

/// A rule and not a `pattern`, because only a rule can say how to mend the value.
fn above_zero(pattern: &str, message: &str) -> Schema {
    let rule = format!("self.matches(r'(?i){pattern}') && self.matches('[1-9]')");
    json_schema!({
        "type": "string",
        "maxLength": 32,
        "x-kubernetes-validations": [{"rule": rule, "message": message}],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4Gi", "4G", "4g", " 4 GiB\r\n", "4GB", "4096Mi", "4096M", "4.0Gi"] {
            assert_eq!(Size(text.into()).bytes(), Ok(4 * GIB), "{text:?}");
        }
        assert_eq!(Size("1.5Ti".into()).bytes(), Ok(1536 * GIB));
    }

    #[test]
    fn bad_sizes_are_refused_with_the_mend() {
        for text in
            ["", "4096", "0Gi", "-4Gi", "Gi", "4Gx", "1e3Gi", "4.4.4G", "99999999999999999999Ti", "４G"]
        {
            assert!(Size(text.into()).bytes().unwrap_err().contains("such as 512Mi"), "{text:?}");
        }
    }

    #[test]
    fn durations() {
        for text in ["90m", "1h30m", "1.5H", " 1h 30m\n", "5400s"] {
            assert_eq!(Span(text.into()).duration(), Ok(Duration::from_secs(5400)), "{text:?}");
        }
        for text in ["", "15", "0s", "-1m", "1d", "5ms", "m"] {
            assert!(Span(text.into()).duration().is_err(), "{text:?}");
        }
    }
}
