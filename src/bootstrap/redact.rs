//! Makes a guest's text safe to show.

use std::ops::Range;

use super::secrets::Secrets;

const MASK: &str = "[redacted]";
/// No more of one line or message is looked at.
pub(super) const MAX_INPUT: usize = 8 << 10;

/// One line without control characters, in which the data's secrets and all that looks like one are masked.
pub(super) fn redact<'a>(text: &str, secrets: impl FnOnce() -> &'a Secrets) -> String {
    let text = without_quoted_data(bounded(text));
    let mut ranges = recognize(&text);
    ranges.extend(secrets().ranges(&text));
    ranges.sort_by_key(|range| range.start);

    let (mut shown, mut done) = (String::new(), 0);
    for range in ranges {
        if range.start > done || shown.is_empty() {
            shown.extend([&text[done..range.start], MASK]);
        }
        done = done.max(range.end);
    }
    shown += &text[done..];
    shown.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Cuts between words, so that no part of a secret is left unrecognisable.
fn bounded(text: &str) -> &str {
    if text.len() <= MAX_INPUT {
        return text;
    }
    text[..text.floor_char_boundary(MAX_INPUT)].trim_end_matches(|c: char| !c.is_whitespace())
}

/// A line without terminal escapes, control characters, and the marks that reorder or hide text.
pub(super) fn printable(line: &str) -> String {
    let line = bounded(line);
    if line.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return line.to_owned();
    }
    let hidden = regex!(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*|[\p{Cc}\p{Cf}\x{2028}\x{2029}\x{fffd}]");
    hidden.replace_all(&line.replace('\t', " "), "").into_owned()
}

/// Takes out the pieces of user-data that cloud-init's errors and the shell's trace quote. They can be any line
/// of it, or part of one, so nothing could tell whether they are secret. The line numbers stay.
/// Every line comes out [`printable`].
pub(super) fn without_quoted_data(text: &str) -> String {
    let lines: Vec<_> = text.split(['\n', '\r']).filter(|line| !line.is_empty()).map(printable).collect();
    let rules = [
        (regex!(r#"(?:\n.*?)?in "<[a-z ]+>", (line [0-9]+, column [0-9]+):\n.*(?:\n.*?\^\n?)?"#), " ($1) "),
        (regex!(r#"(: "while .*)\n([a-z])"#), "$1 $2"),
        (regex!(r#"(column [0-9]+\)) ""#), "$1\""),
        (
            regex!(r#"(undefined alias|for the tag|duplicate anchor|tag handle|', got) '[^'\n]*'"#),
            "$1 [redacted]",
        ),
        (regex!(r"(Unable to parse Jinja template.*? on line [0-9]+): .*"), "$1"),
        (regex!(r"(Unhandled [a-z -]+ \([^)\n]*\) userdata): .*"), "$1"),
        (regex!(r"(Failed to shellify) [\[{].*"), "$1 the list of commands"),
        (regex!(r"(Unable to shellify type .*?) Got: .*"), "$1"),
        (regex!(r"(\{'.*\}|\['.*\]|'[^'\n]*') (is not of type|is not valid under)"), "[redacted] $2"),
        // The shell's trace, after any prefix and with any prompt. bash quotes an argument that spans lines.
        (
            regex!(
                r"(?xm) ( (?: (?:^|[^A-Za-z0-9+\n-]) \++ (?:[^\s+-]\S*[:>])? | [A-Za-z0-9]\++ ) \ [^\s=]+ ) [\ =]
                (?: (?:[^'\n]*'[^'\n]*')* (?:[^'\n]*[\ =])? '[^'\n]*\n[^']*'(?:$|\ .*) | .* )"
            ),
            "$1 ...",
        ),
    ];
    rules
        .into_iter()
        .fold(lines.join("\n"), |text, (pattern, with)| pattern.replace_all(&text, with).into_owned())
}

/// Where `text` has something that is a secret by its shape or by the name in front of it.
pub(super) fn recognize(text: &str) -> Vec<Range<usize>> {
    // In each, the first group that takes part is the secret.
    let shapes = [
        regex!(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?:-----END|$)"),
        regex!(r"(?-u:\b)[a-z0-9]{6}\.([a-z0-9]{16})(?-u:\b)"),
        regex!(r"(eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_.-]{8,})"),
        regex!(r"K10[0-9a-f]+::([^\s'\x22]+)"),
        regex!(r"(\$(?:[156y7]|2[aby]|gy|apr1)\$[A-Za-z0-9./$=,]{6,})"),
        regex!(r"://[^/\s:@]*:([^\s/]+)@"),
        // A password with a slash, which is not the port and path of `registry:5000/image@digest`.
        regex!(r#"://[^/\s:@\[]*:([0-9]*[^\s/0-9][^\s"]*)@"#),
        // A token in the user's place.
        regex!(r"://([^/\s:@]{12,})(?::[^\s/]*)?@"),
        regex!(r#"[?&](?i:[a-z-]*sig(?:nature)?|key|code|jwt)=([^\s&"']+)"#),
        regex!(r#"(?i:cookie): *([^\s="']+=[^\n"']+)"#),
        regex!(r"(?i:bearer|authorization: *(?:basic|token)) +([A-Za-z0-9_.~+/=-]{8,})"),
        regex!(r"PVEAPIToken=[^=\s]+=([A-Za-z0-9-]+)"),
        regex!(
            r"(?-u:\b)((?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|tskey-|hvs\.|sk_live_|AKIA)[A-Za-z0-9_-]{12,})"
        ),
        regex!(r#"(?: -u|--user)[ =]+["']?[^\s:]+:([^\s"']+)"#),
        regex!(r#"(?:sshpass|login|mysql)(?: [^\n|;&]*?)? -p *["']?([^\s"']+)"#),
        regex!(r#"[^\s:"']+:([^\s"']+)["']? *\| *(?:sudo )?chpasswd"#),
        regex!(
            r#"(?i:token|password|secret|certificatekey)(?:: Invalid value:)? \\?["']([^"'\\\s]+)\\?["']"#
        ),
        regex!(
            r#"(?x) --[a-z-]*(?:token|password|passwd|secret|-key|authkey|apikey) (?:',)?\ +
            (?: "([^"\n]+)" | '([^'\n]+)' | ([^\s"'-][^\s"']*) )"#
        ),
    ];
    let groups = shapes.into_iter().flat_map(|shape| shape.captures_iter(text));
    let mut ranges: Vec<_> =
        groups.filter_map(|found| Some(found.iter().skip(1).flatten().next()?.range())).collect();
    ranges.extend(named_values(text).chain(tokens_in_paths(text)));

    let words = regex!(r"[A-Za-z0-9+/_.-]{12,}={0,2}").find_iter(text);
    let words =
        words.filter(|word| looks_secret(word.as_str()) && !text[..word.start()].ends_with("sha256:"));
    ranges.extend(words.map(|word| word.range()));
    ranges
}

/// `password: x`, `API_TOKEN=x` and `"secret": "x"`, but not the prose of "invalid token: it has expired".
fn named_values(text: &str) -> impl Iterator<Item = Range<usize>> {
    let pattern = regex!(
        r#"(?xm) (?<name> [A-Za-z0-9_./-]*
            (?i: passw(?:or)?d | passphrase | [_-]pass | [_-]pwd | secret(?:_?id)? | token | credentials? | psk | \bauth
               | key-data | _key | (?:api|access|auth|private|secret|certificate|activation|license|encryption)-?key ) )
        \\?["']? (?: \ *=\ * | (?<colon>:) \ * )
        (?: \\?"(?<double>[^"\n]+?)\\?" | '(?<single>[^'\n]+)' | ["']?(?<bare>[^\s"'|>{\[][^\s"']*) )"#
    );
    pattern.captures_iter(text).filter_map(move |found| {
        let name = found.name("name")?;
        let Some(bare) = found.name("bare") else {
            return found.name("double").or(found.name("single")).map(|value| value.range());
        };
        if found.name("colon").is_none() {
            return Some(bare.range());
        }
        let rest = text[bare.end()..].lines().next().unwrap_or_default();
        let lead = text[..name.start()].rsplit('\n').next().unwrap_or_default();
        let is_program = matches!(name.as_str(), "chpasswd" | "passwd") && lead.is_empty();
        let is_prose =
            !rest.is_empty() && bare.as_str().trim_end_matches(':').chars().all(char::is_alphabetic);
        if name.as_str().starts_with('/') || is_program && !rest.is_empty() {
            None
        } else if is_prose
            && name.as_str().to_lowercase().contains("pass")
            && lead.trim_matches([' ', '-']).is_empty()
        {
            Some(bare.start()..bare.end() + rest.len())
        } else {
            (!is_prose).then(|| bare.start()..bare.start() + bare.as_str().trim_end_matches([':', ',']).len())
        }
    })
}

/// Private repositories take their token as a folder of the URL.
fn tokens_in_paths(text: &str) -> impl Iterator<Item = Range<usize>> {
    regex!(r"://\S+").find_iter(text).flat_map(|url| {
        let folders = regex!(r"/[A-Za-z0-9]{12,}(?-u:\b)").find_iter(url.as_str());
        let tokens = folders.filter(|folder| is_random(&folder.as_str()[1..]));
        tokens.map(move |token| url.start() + token.start() + 1..url.start() + token.end())
    })
}

/// The percentage of `word` that is of `class`.
fn share(word: &str, class: fn(&u8) -> bool) -> usize {
    word.bytes().filter(class).count() * 100 / word.len()
}

/// Random text switches between cases and digits far more often than any name does.
fn is_random(word: &str) -> bool {
    let class = |byte: u8| (byte.is_ascii_uppercase(), byte.is_ascii_digit());
    let switches = word.as_bytes().windows(2).filter(|pair| class(pair[0]) != class(pair[1])).count();
    share(word, u8::is_ascii_uppercase) >= 15
        && share(word, u8::is_ascii_lowercase) >= 15
        && switches * 3 >= word.len()
}

/// Key material in hex or base64, a mistyped bootstrap token, or a word that says what it is.
fn looks_secret(word: &str) -> bool {
    let digits = share(word, u8::is_ascii_digit);
    let random = word.len() >= 24 && is_random(word);
    let hex = word.len() >= 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let token = digits >= 15 && regex!(r"^[A-Za-z0-9]{6}\.[A-Za-z0-9]{12,}$").is_match(word);
    let telling = regex!(r"(?i-u)secret|passw|(^|[_-])(key|token)[_-]");
    random || hex || token || digits > 0 && !word.contains(['/', '.']) && telling.is_match(word)
}
