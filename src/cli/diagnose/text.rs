//! The report for a person: verdict, cause, evidence, what to do.

use crate::api::conditions::one_line;
use crate::api::report::Report;

const LABEL_WIDTH: usize = 12;

pub(in crate::cli) fn render(title: &str, report: &Report) -> String {
    let mut text = format!("{}\n\n", one_line(title));
    let mut section = |label: &str, lines: &[String]| {
        for (index, line) in lines.iter().enumerate() {
            text += &format!("{:LABEL_WIDTH$}{}\n", if index == 0 { label } else { "" }, one_line(line));
        }
    };
    let verdict = match report.cause {
        Some(_) if !report.verdict.is_final() => format!("{} (no proof either way)", report.verdict),
        _ => report.verdict.to_string(),
    };
    section("Verdict:", &[verdict]);
    section("Cause:", report.cause.map(|cause| cause.to_string()).as_slice());
    section("Message:", std::slice::from_ref(&report.message));
    section("Evidence:", &report.log);
    section("Warnings:", &report.warnings);
    section("What to do:", report.hint.as_slice());
    text
}
