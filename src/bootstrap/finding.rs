//! A report in the making. Guest text leaves this module only through [`Finding::report`], which makes it safe.

use super::cloud_init::distinct;
use super::{Payload, hints};
use crate::api::report::{Cause, Report, Verdict};

const MAX_MESSAGE: usize = 768;
const MAX_LINE: usize = 512;
const MAX_WARNINGS: usize = 8;
const MAX_LINES: usize = 40;
const MAX_LOG: usize = 4096;

#[derive(Default)]
pub(super) struct Finding {
    pub cause: Option<Cause>,
    pub message: String,
    hint: Option<&'static str>,
    warnings: Vec<String>,
    log: Vec<String>,
}

impl Finding {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause: Some(cause), message: message.into(), ..Self::default() }
    }

    /// The message must be in our own words alone.
    pub fn plain(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// Replaces the cause's usual hint with a more exact one.
    pub fn hint(self, hint: impl Into<Option<&'static str>>) -> Self {
        Self { hint: hint.into().or(self.hint), ..self }
    }

    /// The hint that the report will have.
    pub fn mend(&self) -> Option<&'static str> {
        self.hint.or(self.cause.and_then(hints::for_cause))
    }

    pub fn warn(mut self, warnings: impl IntoIterator<Item = String>) -> Self {
        self.warnings.extend(warnings);
        self
    }

    pub fn log(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.log.extend(lines);
        self
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self { message: format!("{prefix}: {}", self.message), ..self }
    }

    /// Keeps what followed from this cause as evidence.
    pub fn led_to(self, consequence: Option<Self>) -> Self {
        self.log(consequence.into_iter().flat_map(|finding| finding.log))
    }

    pub fn report(self, verdict: Verdict, payload: &Payload) -> Report {
        let hint = self.mend().map(String::from);
        let safe = |text: &str, limit| shorten(payload.redact(text), limit);
        // Most reports are a plain "still running", which is not worth a search of the data for secrets.
        let message = if self.cause.is_some() { safe(&self.message, MAX_MESSAGE) } else { self.message };
        let mut warnings =
            distinct(self.warnings.iter().take(2 * MAX_WARNINGS).map(|warning| safe(warning, MAX_LINE)));
        warnings.retain(|warning| !message.contains(warning.as_str()));
        warnings.truncate(MAX_WARNINGS);

        // The end of an excerpt is nearest to the failure, so that is what stays.
        let mut room = MAX_LOG;
        let mut log = distinct(self.log.iter().rev().take(MAX_LINES).map(|line| safe(line, MAX_LINE)));
        log.retain(|line| room.checked_sub(line.len() + 1).inspect(|left| room = *left).is_some());
        log.reverse();

        Report { verdict, cause: self.cause, message, hint, warnings, log }
    }
}

/// Cuts from the middle: an error names what was tried first and why it failed last.
fn shorten(text: String, limit: usize) -> String {
    const GAP: &str = " [...] ";
    if text.len() <= limit {
        return text;
    }
    let half = (limit - GAP.len()) / 2;
    let (head, tail) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    format!("{}{GAP}{}", &text[..head], &text[tail..])
}
