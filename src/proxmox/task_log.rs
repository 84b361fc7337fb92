//! What a task's log adds to its exit status, which is often no more than an exit code.

use std::sync::LazyLock;

use regex::Regex;

/// How many lines of a log are shown with a failure, and how much of each.
const MOST_LINES: usize = 3;
const LINE_BYTES: usize = 200;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static COMPLAINT: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(?i)^(kvm|qemu-img|swtpm\w*|scp|ssh):|\b(error|fail(ed|ure)?|cannot|can't|could not|unable|denied|refused|invalid|insufficient|no such|no space|not (found|exist|allowed|online|supported)|timed out|timeout)\b",
    )
});
/// An exit status that says only that some program failed.
static OPAQUE: LazyLock<Regex> = LazyLock::new(|| regex(r"exit code|exited with code|aborted$"));
static PROGRESS: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^\s*(\d+K[ .]|(\S+: )?transferred |trying to acquire |Formatting ')"));
static STAMP: LazyLock<Regex> = LazyLock::new(|| regex(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "));
static USER_INFO: LazyLock<Regex> = LazyLock::new(|| regex(r"://[^/\s]*@"));
/// A query ends at a space or a quote. The target of a redirect may lack the scheme and the host.
static QUERY: LazyLock<Regex> = LazyLock::new(|| regex(r#"((?:://|Location: )[^\s?]*)\?[^\s'"]+"#));

/// `text` without the parts of URLs that may be a credential. A download's log also shows where it was redirected to.
fn redact(text: &str) -> String {
    QUERY.replace_all(&USER_INFO.replace_all(text, "://[redacted]@"), "$1?[redacted]").into_owned()
}

fn is_worth_showing(line: &str) -> bool {
    !line.trim().is_empty() && !line.starts_with("TASK ") && !PROGRESS.is_match(line)
}

/// The exit status of a task that failed, followed by the last lines of its `log` that say why.
pub(super) fn explain_failure(status: &str, log: &[String]) -> String {
    let lines = log.iter().filter(|line| is_worth_showing(line)).map(|line| STAMP.replace(line.trim(), ""));
    let lines: Vec<_> = lines.filter(|line| !status.contains(&**line)).collect();
    let mut telling: Vec<_> = lines.iter().filter(|line| COMPLAINT.is_match(line)).collect();
    telling.dedup();
    if telling.is_empty() && OPAQUE.is_match(status) {
        telling.extend(lines.last());
    }
    let shown = telling[telling.len().saturating_sub(MOST_LINES)..].iter().map(|line| {
        let line = redact(line);
        line[..line.floor_char_boundary(LINE_BYTES)].to_owned()
    });
    match shown.collect::<Vec<_>>().join("; ") {
        shown if shown.is_empty() => redact(status),
        shown => format!("{} (its log: {shown})", shorten(redact(status))),
    }
}

/// Leaves room for the log after a status that quotes a long command, whose cause is at its end.
fn shorten(status: String) -> String {
    if status.len() <= 2 * LINE_BYTES {
        return status;
    }
    let [head, tail] =
        [LINE_BYTES / 2, status.len() - LINE_BYTES / 2].map(|at| status.floor_char_boundary(at));
    format!("{}...{}", &status[..head], &status[tail..])
}

/// Each warning in `log`. Only a warning's first line is marked, so it is taken to go on until the next one, or until
/// the task reports progress or its end.
pub(super) fn warnings(log: &[String]) -> Vec<String> {
    let starts = log.iter().enumerate().filter_map(|(at, line)| Some((at, line.strip_prefix("WARN: ")?)));
    let whole = starts.map(|(at, first)| {
        let more = log[at + 1..].iter().map(|line| line.trim()).filter(|line| !line.is_empty());
        let more = more.take_while(|line| is_worth_showing(line) && !line.starts_with("WARN: "));
        redact(&[first].into_iter().chain(more).collect::<Vec<_>>().join(" "))
    });
    whole.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str) -> Vec<String> {
        text.lines().map(str::to_owned).collect()
    }

    #[test]
    fn a_failure_is_shown_with_the_lines_that_say_why() {
        for (status, log, added) in [
            (
                "download failed: exit code 8",
                "Connecting to a:80... connected.\n2026-12-29 03:31:44 ERROR 404: File not found.\nTASK ERROR: x",
                " (its log: ERROR 404: File not found.)",
            ),
            ("start failed: QEMU exited with code 1", "one\nsomething odd\n\n", " (its log: something odd)"),
            (
                "bridge 'a' does not exist",
                "bridge 'a' does not exist\nTASK ERROR: bridge 'a' does not exist",
                "",
            ),
            ("checksum mismatch", "calculating checksum...\ntransferred 1 of 2, no error", ""),
        ] {
            assert_eq!(explain_failure(status, &lines(log)), format!("{status}{added}"));
        }
    }

    #[test]
    fn credentials_in_any_url_are_redacted_before_a_line_is_cut() {
        let long = "x".repeat(300);
        let log = format!(
            "failed: https://me:hun@ter2{long}@a.test/b.img\nLocation: /c?sig=hunter2 [following] error\n\
             cannot open 'https://cdn.test/d?X-Amz-Signature=hunter2&e=1'"
        );
        let text = explain_failure("of http://a.test/?k=hunter2 failed: exit code 8", &lines(&log));
        assert!(!text.contains("hun") && !text.contains("ter2") && text.contains("a.test/b.img"), "{text}");
    }

    #[test]
    fn a_warning_is_given_whole() {
        let log =
            "start\nWARN: one\n  goes on\n\nand on\nWARN: two\ntransferred 1 of 2\nmore\nTASK WARNINGS: 2";
        assert_eq!(warnings(&lines(log)), ["one goes on and on", "two"]);
    }
}
