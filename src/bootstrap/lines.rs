//! Turns a log into plain lines, once, so that no reader has to know how an image decorates them.

use regex::Regex;

use super::redact;

/// A longer text before cloud-init's banner is another program's unfinished line.
const MAX_PREFIX: usize = 120;
const MAX_PREFIXES: usize = 4;
const DATE_WORD: &str = "Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec";

/// The lines of `text` without colours, carriage returns, time stamps, journal prefixes and quoted user-data.
/// Indentation stays, and blank lines go.
pub(super) fn plain(text: &str) -> Vec<String> {
    let lines: Vec<_> = text.split(['\n', '\r']).map(redact::printable).collect();
    let own_prefix = prefix_of_banners(&lines);
    let bare = lines.iter().map(|line| {
        let prefix = own_prefix.as_ref().and_then(|prefix| prefix.find(line));
        without_stamps(&line[prefix.map_or(0, |prefix| prefix.end())..]).trim_end()
    });
    let bare: Vec<_> = bare.filter(|line| !line.is_empty()).collect();
    // curl's meter and dpkg's questions end with no newline, so an error is glued to them.
    let unfinished = regex!(r"^.+?(curl: \([0-9]+\) |dpkg: error )");
    redact::without_quoted_data(&bare.join("\n"))
        .lines()
        .map(|line| unfinished.replace(line, "$1").into_owned())
        .collect()
}

/// Whatever stands before cloud-init's banners was put there by the image's log filter, and is on the other lines too.
fn prefix_of_banners(lines: &[String]) -> Option<Regex> {
    let mut shapes = Vec::new();
    for line in lines {
        let Some((prefix, rest)) = line.split_once("Cloud-init v. ") else { continue };
        // In cloud-init's own log the banner is a record like any other.
        let is_filters = prefix.len() <= MAX_PREFIX && !prefix.trim().is_empty() && !prefix.contains(".py[");
        let shape = (is_filters && rest.contains(" running '")).then(|| shape_of(prefix));
        shapes.extend(shape.filter(|shape| shapes.len() < MAX_PREFIXES && !shapes.contains(shape)));
    }
    Regex::new(&format!("^(?:{})", shapes.join("|"))).ok().filter(|_| !shapes.is_empty())
}

/// A pattern for `prefix` as it would read at any other time.
fn shape_of(prefix: &str) -> String {
    let (prefix, gap) = prefix.strip_suffix(' ').map_or((prefix, ""), |prefix| (prefix, "(?: |$)"));
    let pieces =
        regex!("[0-9a-f]{12,}| *[0-9]+|[A-Za-z]+|.").find_iter(prefix).map(|piece| match piece.as_str() {
            hex if hex.len() >= 12 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => "[0-9a-f]+".into(),
            "AM" | "PM" => "[AP]M".into(),
            number if number.ends_with(|c: char| c.is_ascii_digit()) => " *[0-9]+".into(),
            word if DATE_WORD.split('|').any(|name| name == word) => "[A-Z][a-z]{2}".into(),
            other => regex::escape(other),
        });
    pieces.chain([gap.into()]).collect()
}

/// For the stamps that a script adds to some lines only, and for logs without banners.
fn without_stamps(mut line: &str) -> &str {
    let stamp = regex!(&format!(
        r"(?x) ^(?:<[0-9]+>)?
        (?: \[? (?: [0-9]{{4}}[-/][0-9]{{2}}[-/][0-9]{{2}}[T\ ] | (?:(?:{DATE_WORD})\ +){{1,2}}[0-9]+\  )?
                [0-9]{{2}}:[0-9]{{2}}:[0-9]{{2}} (?:[.,][0-9]+)? (?:Z|\ UTC|\ ?[+-][0-9]{{2}}:?[0-9]{{2}})? (?:\ 20[0-9]{{2}})? \]? :?
          | \[\ *[0-9]+\.[0-9]+\]
          | cloud-init\[[0-9]+\]: )
        # The journal's host and program, or a container's stream.
        (?: (?:\ [A-Za-z0-9.-]+)?\ (?:[A-Za-z0-9_.-]+\[[0-9]+\]|cloud-init): | \ std(?:out|err)\ [FP] )?
        (?:\ |$)"
    ));
    let is_record = |rest: &str| regex!(r"^- [^ \[]+\[[A-Z]+\]: ").is_match(rest);
    // The time in one of cloud-init's own records is part of the record.
    while let Some(found) = stamp.find(line).filter(|found| !is_record(&line[found.end()..])) {
        line = &line[found.end()..];
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stamps_go_and_indentation_stays() {
        for prefix in [
            "[2026-02-09 08:30:15] ",
            "2026-02-09T08:30:15.123456Z ",
            "2026/02/09 08:30:15 ",
            "Mon Feb  9 08:30:15 UTC 2026: ",
            "[08:30:15] ",
            "Feb 09 08:30:15 node-1 cloud-init[640]: ",
            "2026-02-09T08:30:15+01:00 node-1.example.org sh[640]: ",
            "<14>Feb  9 08:30:15 cloud-init: ",
            "[   14.201337] cloud-init[640]: ",
            "2026-02-09T08:30:15.897240403Z stderr F ",
            "\x1b[2m[2026-02-09 08:30:15]\x1b[0m [2026-02-09 08:30:15] ",
        ] {
            let text = format!("{prefix}first\r\n{prefix}\r\n{prefix}\tsecond\r\n");
            assert_eq!(plain(&text), ["first", " second"], "{prefix}");
        }
    }

    #[test]
    fn a_prefix_of_any_shape_is_learnt_from_the_banners() {
        let banner = "Cloud-init v. 25.1 running 'init' at some time";
        let text =
            format!("node-1 (Jan,  9 s)> {banner}\nnode-1 (Feb, 10 s)>  second\nnode-1 (Feb, 11 s)>\n");
        assert_eq!(plain(&text), [banner, " second"]);
    }

    #[test]
    fn a_programs_own_words_are_no_stamp() {
        let lines = [
            "2026-02-09 08:30:38,120 - util.py[DEBUG]: Cloud-init v. 22.4 running 'init' at some time",
            "2026-02-09 08:30:38,120 - util.py[DEBUG]: Reading a file",
            "E0209 08:30:15.678111     776 run.go:72] failed",
            "[preflight] Running pre-flight checks",
            "52:54:00:12:34:56 is taken",
        ];
        assert_eq!(plain(&lines.join("\n")), lines);
    }
}
