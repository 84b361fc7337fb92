//! Finds the values in bootstrap data that must not be shown. It reads lines and not YAML, because the data
//! that guests quote most is the data that does not parse.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::{Engine, prelude::BASE64_STANDARD};

use super::arguments::Arguments;
use super::payload::{MAX_BYTES, unzip};
use super::redact;

/// A shorter value would blank out ordinary words.
const MIN_LENGTH: usize = 4;
/// Beyond this many, only the patterns protect the rest. Values under a telling name are taken first.
const MAX_SECRETS: usize = 4096;

#[derive(Default)]
pub(super) struct Secrets {
    values: BTreeSet<String>,
    arguments: Arguments,
}

impl Secrets {
    pub fn find(data: &str) -> Self {
        let mut secrets = Self::default();
        let lines: Vec<_> = data.lines().map(redact::printable).collect();
        for line in &lines {
            for range in redact::recognize(line) {
                secrets.add(&line[range]);
            }
        }
        secrets.add_blocks(&lines);
        let arguments = Arguments::find(&lines);
        arguments.opaque.iter().for_each(|argument| secrets.add(argument));
        secrets.arguments = arguments;
        secrets
    }

    /// Where they occur in `text`.
    pub fn ranges<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        let values = self.values.iter().flat_map(|secret| text.match_indices(secret.as_str()));
        values.map(|(at, found)| at..at + found.len()).chain(self.arguments.ranges(text))
    }

    /// The contents of files, and of blocks under a name such as `chpasswd`.
    fn add_blocks(&mut self, lines: &[String]) {
        let private_name = regex!(r"(?i-u)key|secret|token|passw|cred|auth|\.pem|\.env|netrc|shadow|licen");

        // The indentation of the block's key, and whether all of the block is private.
        let mut block: Option<(usize, bool)> = None;
        for (at, line) in lines.iter().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
            let indent = indent_of(line);
            if let Some((_, private)) = block.filter(|(outer, _)| indent > *outer) {
                self.add_content(line, private);
                continue;
            }
            block = None;
            let Some((key, value)) = line[indent..].split_once(':') else {
                // Decoded files follow the data, with nothing around them.
                if indent == 0 {
                    self.add_content(line, false);
                }
                continue;
            };
            let value = value.trim();
            let private_file = || {
                path_of(lines, at).is_some_and(|path| private_name.is_match(path) && !path.ends_with(".sh"))
            };
            match key {
                "content" if value.starts_with(['|', '>']) => block = Some((indent, private_file())),
                "content" => {
                    let private = private_file();
                    let plain = BASE64_STANDARD
                        .decode(value.trim_matches(['"', '\'']))
                        .ok()
                        .and_then(|bytes| String::from_utf8(bytes).ok());
                    let text = [&value.replace("\\n", "\n"), "\n", &plain.unwrap_or_default()].concat();
                    text.lines().for_each(|line| self.add_content(line, private));
                }
                "chpasswd" | "ssh_keys" => block = Some((indent, true)),
                _ if value.starts_with(['|', '>']) && private_name.is_match(key) => {
                    block = Some((indent, true))
                }
                _ => {}
            }
        }
    }

    fn add_content(&mut self, line: &str, private: bool) {
        let is_listed = line.trim().starts_with("- ");
        let line = line.trim().trim_start_matches("- ").trim_matches(['"', '\'']);
        // A word that stands alone on its line is a value; settings and commands have more around them.
        let alone =
            line.len() >= 8 && !line.contains([' ', ':', '=', '[', '<']) && !line.starts_with(['/', '#']);
        let is_name = line.chars().all(|c| c.is_ascii_lowercase() || "_-.".contains(c));
        // Such as certSANs and ignorePreflightErrors, which explain failures.
        let is_setting = is_listed && regex!(r"^([a-z0-9-]+\.){2,}[a-z0-9/]+$|^[A-Za-z-]+$").is_match(line);
        if alone && (private || !is_name && !is_setting) {
            self.add(line);
        } else if private && !line.ends_with(':') {
            self.add(line);
            // `user:password` and `NAME=value`. YAML's `name: value` is left to the patterns.
            if let Some((_, value)) =
                line.split_once([':', '=']).filter(|(_, value)| !value.starts_with([' ', '/']))
            {
                self.add(value);
            }
        }
    }

    fn add(&mut self, value: &str) {
        let value = value.trim().trim_matches(['"', '\'']);
        let ordinary =
            regex!(r"(?i-u)^(true|false|null|none|random|root|text|hash)$|\{\{|^\$[({A-Z_]").is_match(value);
        if (MIN_LENGTH..=redact::MAX_INPUT).contains(&value.len())
            && !ordinary
            && self.values.len() < MAX_SECRETS
        {
            self.values.insert(value.to_owned());
        }
    }
}

/// Of a key, so that the first key of a list's entry is level with the others.
fn indent_of(line: &str) -> usize {
    line.len() - line.trim_start_matches([' ', '-']).len()
}

/// The path in the `write_files` entry whose `content` is on line `at`. It may come before or after.
fn path_of(lines: &[String], at: usize) -> Option<&str> {
    const REACH: usize = 200;
    let indent = indent_of(&lines[at]);
    let begins_entry = |line: &String| indent_of(line) <= indent && line.trim_start().starts_with("- ");
    let first = (at.saturating_sub(REACH)..=at).rfind(|&at| begins_entry(&lines[at]))?;
    let others = lines[first + 1..].iter().take(REACH).take_while(|line| !begins_entry(line));
    [&lines[first]].into_iter().chain(others).find_map(|line| line.get(indent..)?.strip_prefix("path:"))
}

/// The data, followed by the text of its base64, gzipped and URL-encoded parts, and of theirs.
pub(super) fn unfold(data: &str) -> String {
    let encoded =
        regex!(r#"data:[a-z/;=0-9-]*,([^"]*%[^"]*)|((?:[A-Za-z0-9+/]{60,}\n *)*[A-Za-z0-9+/]{2,}={0,2})"#);
    let mut all = data.to_owned();
    let (mut layer, mut unpacked) = (0..all.len(), 0);
    for _ in 0..2 {
        let mut inner = String::new();
        for found in encoded
            .find_iter(&all[layer.clone()])
            .map(|found| found.as_str())
            .filter(|found| found.len() >= 12)
        {
            let bytes = match found.split_once(',') {
                Some((_, url)) => Some(percent_encoding::percent_decode_str(url).collect()),
                None => BASE64_STANDARD.decode(found.replace(['\n', ' '], "")).ok(),
            };
            let Some(bytes) = bytes.and_then(|bytes: Vec<u8>| unzip(&bytes).ok()) else { continue };
            unpacked += bytes.len();
            if unpacked > MAX_BYTES {
                break;
            }
            if let Ok(text) = std::str::from_utf8(&bytes) {
                inner.extend(["\n", text]);
            }
        }
        layer = all.len()..all.len() + inner.len();
        all += &inner;
    }
    all
}
