//! cloud-init's own account of this boot: `status.json` and `result.json`, as versions 22 to 26 write them.

use serde_json::Value;

use super::evidence::{Evidence, File};

const STAGES: [&str; 5] = ["init-local", "init", "modules-init", "modules-config", "modules-final"];
const MAX_ENTRIES: usize = 64;

#[derive(Default)]
pub(super) struct Outcome {
    pub datasource: Option<String>,
    /// The stage that is running; none between stages, too.
    pub stage: Option<String>,
    /// Earliest stage first.
    pub errors: Vec<Error>,
    /// Recorded since 23.4. Before that they are only in the logs.
    pub warnings: Vec<String>,
}

#[derive(PartialEq)]
pub(super) struct Error {
    /// Spelt with underscores. None when a whole stage failed.
    pub module: Option<String>,
    pub text: String,
}

impl Outcome {
    /// Takes what it can: a file that is cut short or of another shape yields nothing.
    pub fn read(evidence: &Evidence) -> Self {
        let json = |file| evidence.text(file).and_then(|text| serde_json::from_str(text).ok());
        let [status, result] = [File::Status, File::Result].map(|file| json(file).unwrap_or(Value::Null));
        let (status, result) = (&status["v1"], &result["v1"]);
        let stages = STAGES.map(|stage| &status[stage]);

        let errors = stages.iter().chain([&result]).flat_map(|part| strings(&part["errors"]));
        let warnings = ["CRITICAL", "ERROR", "WARNING", "DEPRECATED"].into_iter().flat_map(|level| {
            stages.iter().flat_map(move |stage| strings(&stage["recoverable_errors"][level]))
        });
        Self {
            datasource: result["datasource"].as_str().or(status["datasource"].as_str()).map(String::from),
            stage: status["stage"].as_str().map(String::from),
            errors: distinct(errors.map(Error::parse)),
            warnings: distinct(warnings.map(super::redact::without_quoted_data)),
        }
    }

    pub fn in_final_stage(&self) -> bool {
        self.stage.as_deref() == Some("modules-final")
    }

    /// `DataSourceNone` is what cloud-init settles for when it finds no seed.
    pub fn used_fallback(&self) -> bool {
        self.datasource.as_deref().is_some_and(|source| source.starts_with("DataSourceNone"))
    }
}

impl Error {
    /// A module's error is a Python tuple: `('write_files', OSError('Unknown user'))`.
    fn parse(raw: &str) -> Self {
        let (module, text) = match regex!(
            r#"(?s)^\('([A-Za-z0-9_-]+)', [A-Za-z0-9_.]+\(['"]?(.*?)['"]?,?\)\)$"#
        )
        .captures(raw)
        {
            Some(parts) => (Some(parts[1].replace('-', "_")), parts[2].to_owned()),
            None => (None, raw.to_owned()),
        };
        let text = regex!(r"\\+n").replace_all(&text, "\n");
        let text = regex!(r#"\\+(['"])"#).replace_all(&text, "$1");
        let text = regex!(r"(?m)^(Reason|Stdout|Stderr): -?$").replace_all(&text, "");
        Self { module, text: super::redact::without_quoted_data(&text) }
    }

    /// Says only that the last of the user's commands exited with an error.
    pub fn is_of_commands(&self) -> bool {
        self.module.as_deref() == Some("scripts_user")
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.module {
            Some(module) => write!(f, "cloud-init module {module} failed: {}", self.text),
            None => write!(f, "cloud-init failed: {}", self.text),
        }
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).take(MAX_ENTRIES)
}

pub(super) fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if kept.len() == MAX_ENTRIES {
            break;
        }
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
