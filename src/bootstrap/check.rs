//! Checks bootstrap data before a VM is made for it. Only what is certain to fail is refused.
//! Messages give line numbers and never quote the data.

use serde_saphyr::granit_parser::{ErrorKind, Event, Parser};

use super::Format;
use super::cloud_init::distinct;
use super::jinja::{SyntaxError, Template};
use super::payload::{MAX_BYTES, detect, unzip};

const MAX_WARNINGS: usize = 8;

/// Why no guest could run this data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bootstrap data {0}")]
pub struct Invalid(String);

/// Returns warnings about what may fail. `meta_data_keys` are those that the seed will offer.
pub fn check(bytes: &[u8], meta_data_keys: &[&str]) -> Result<Vec<String>, Invalid> {
    let bytes =
        unzip(bytes).map_err(|error| Invalid(format!("starts as gzip but cannot be unpacked: {error}")))?;
    if bytes.len() > MAX_BYTES {
        return Err(Invalid(format!("is larger than {} MiB", MAX_BYTES >> 20)));
    }
    if bytes.trim_ascii().is_empty() {
        return Err(Invalid("is empty".into()));
    }
    let text = String::from_utf8_lossy(&bytes);
    let mut warnings = Vec::new();
    match detect(&text) {
        Format::Ignition => {
            serde_json::from_slice::<serde::de::IgnoredAny>(&bytes)
                .map_err(|error| Invalid(format!("is not valid JSON, as Ignition needs: {error}")))?;
        }
        Format::CloudInit if is_cloud_config(&text) && std::str::from_utf8(&bytes).is_err() => {
            return Err(Invalid("is a cloud-config that is not valid UTF-8".into()));
        }
        Format::CloudInit => check_cloud_init(&text, meta_data_keys, &mut warnings)?,
        Format::Unrecognized => check_headerless(&text, &mut warnings)?,
        Format::Talos | Format::Windows | Format::Unknown => {}
    }
    warnings = distinct(warnings);
    warnings.truncate(MAX_WARNINGS);
    Ok(warnings)
}

fn is_cloud_config(text: &str) -> bool {
    regex!(r"(?i)^\s*#cloud-config(\s|$)").is_match(text)
}

fn check_headerless(text: &str, warnings: &mut Vec<String>) -> Result<(), Invalid> {
    if text.starts_with("\u{feff}#") {
        return Err(Invalid(
            "starts with a byte order mark, which hides its header; save it without one".into(),
        ));
    }
    if regex!(r"(?m)^(runcmd|write_files):").is_match(text) {
        return Err(Invalid(
            "is a cloud-config that does not start with #cloud-config, so it would be ignored".into(),
        ));
    }
    warnings.push("the bootstrap data is in no format that is known here; cloud-init would ignore it".into());
    Ok(())
}

fn check_cloud_init(text: &str, keys: &[&str], warnings: &mut Vec<String>) -> Result<(), Invalid> {
    let Some(header) = regex!(r"(?i)^## template: jinja[ \t\r]*\n").find(text) else {
        if !is_cloud_config(text) {
            return Ok(());
        }
        if regex!(r"\{\{ *(ds\.meta_data|v1)\.").is_match(text) {
            warnings.push(
                "the bootstrap data refers to meta-data but does not start with `## template: jinja`".into(),
            );
        }
        return check_yaml(text, true, warnings);
    };
    let template = Template::scan(text).map_err(|SyntaxError(line, problem)| {
        Invalid(format!(
            "is not a valid jinja template: line {line}: {problem}; put text that is not meant for jinja between \
             {{% raw %}} and {{% endraw %}}"
        ))
    })?;
    for (line, expression) in &template.expressions {
        check_lookup(*line, expression, keys, !template.has_logic, warnings)?;
    }
    let body = template.outline.get(header.end()..).unwrap_or_default();
    if is_cloud_config(body) {
        // Without the header, but with its line, so that line numbers are those of the data.
        check_yaml(&format!("\n{body}"), !template.has_logic, warnings)
    } else if detect(body) == Format::Unrecognized && !template.has_logic {
        check_headerless(body, warnings)
    } else {
        Ok(())
    }
}

/// cloud-init renders a missing key as `CI_MISSING_JINJA_VAR/<key>`, which may do no harm. Going on to look
/// inside that key, or subtracting from it, makes it drop all the data.
fn check_lookup(
    line: usize,
    expression: &str,
    keys: &[&str],
    certain: bool,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let lookup =
        regex!(r#"ds\.meta_data(?:\.([A-Za-z0-9_]{1,64})|\[['"]([A-Za-z0-9_-]{1,64})['"]\])([.\[-]?)"#);
    for found in lookup.captures_iter(expression) {
        let key = found.get(1).or(found.get(2)).map_or("", |key| key.as_str());
        // The NoCloud datasource adds `dsmode` itself.
        let supplied =
            key == "dsmode" || keys.iter().any(|ours| *ours == key || ours.replace('-', "_") == key);
        if supplied
            || regex!(r"default|\bd\(| if | or |^ds\.meta_data\.(get|items|keys|values)\(")
                .is_match(expression)
        {
            continue;
        }
        let offered = keys.join(", ").replace('-', "_");
        let problem = format!(
            "refers on line {line} to ds.meta_data.{key}, which is not supplied; there are: {offered}"
        );
        if certain && !found[3].is_empty() {
            return Err(Invalid(problem));
        }
        warnings.push(format!("the bootstrap data {problem}"));
    }
    Ok(())
}

/// Our parser reads YAML 1.2 and cloud-init's a lenient 1.1, so only errors that both have are certain.
fn check_yaml(text: &str, certain: bool, warnings: &mut Vec<String>) -> Result<(), Invalid> {
    // The two disagree on what ends a line.
    let certain = certain && !regex!(r"[\x{85}\x{2028}\x{2029}]|\r[^\n]").is_match(text);
    let mut commands = Commands::default();
    for step in Parser::new_from_str(text) {
        let (line, problem, shared) = match step {
            Ok((event, span)) => match commands.see(&event) {
                Some(problem) => (span.start.line(), problem.to_owned(), true),
                None => continue,
            },
            Err(error) => (error.marker().line(), error.info(), is_shared(error.kind())),
        };
        if certain && shared {
            return Err(Invalid(format!("is not a valid cloud-config: line {line}: {problem}")));
        }
        warnings.push(format!("the bootstrap data may not be a valid cloud-config: line {line}: {problem}"));
        break;
    }
    Ok(())
}

fn is_shared(kind: &ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        MappingValueNotAllowed
            | BlockSequenceEntryNotAllowed
            | ExpectedBlockMappingKey
            | ExpectedBlockSequenceEntry
            | SimpleKeyExpected
            | UnclosedQuotedScalar
            | UnclosedFlowCollection { .. }
            | MisplacedFlowCollectionEnd
            | MismatchedFlowCollectionEnd { .. }
            | UnexpectedCharacter { .. }
            | TabInBlockIndentation
            | UnknownAnchor
            | UnknownQuotedScalarEscape
    )
}

/// Watches for a `runcmd` entry that YAML reads as a mapping. One is enough for cloud-init to run none.
#[derive(Default)]
struct Commands {
    depth: usize,
    after_key: bool,
    inside: bool,
}

impl Commands {
    fn see(&mut self, event: &Event<'_>) -> Option<&'static str> {
        match event {
            Event::Scalar(text, ..) if self.depth == 1 => self.after_key = text == "runcmd",
            Event::MappingStart(..) if self.inside && self.depth == 2 => {
                return Some(
                    "this runcmd entry is read as a mapping; a command with a colon and a space needs quotes",
                );
            }
            Event::SequenceStart(..) | Event::MappingStart(..) => {
                if self.depth == 1 {
                    self.inside =
                        std::mem::take(&mut self.after_key) && matches!(event, Event::SequenceStart(..));
                }
                self.depth += 1;
            }
            Event::SequenceEnd | Event::MappingEnd => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        None
    }
}
