//! Just enough of jinja to see what cloud-init will make of a template, without rendering it.

const STATEMENTS: &str = "if elif else endif for endfor set endset do macro endmacro call endcall filter endfilter \
    with endwith block endblock extends include import from print autoescape endautoescape";

pub(super) struct Template {
    /// The text with a word in place of each expression, line for line.
    pub outline: String,
    /// It has conditions, loops or trimmed whitespace, so the outline may differ from what is rendered.
    pub has_logic: bool,
    /// Each expression and its line.
    pub expressions: Vec<(usize, String)>,
}

/// What jinja is certain to refuse, and on which line.
pub(super) struct SyntaxError(pub usize, pub &'static str);

impl Template {
    pub fn scan(text: &str) -> Result<Self, SyntaxError> {
        let mut template = Self { outline: String::new(), has_logic: false, expressions: Vec::new() };
        let (mut rest, mut line) = (text, 1);
        while let Some(open) = regex!(r"\{[{%#]").find(rest) {
            // jinja overlooks a comment that opens at the very end.
            if rest[open.start()..].trim_end() == "{#" {
                break;
            }
            template.outline += &rest[..open.start()];
            line += newlines(&rest[..open.start()]);
            let after = &rest[open.end()..];
            let (close, unclosed) = match open.as_str() {
                "{{" => ("}}", "{{ is never closed"),
                "{%" => ("%}", "{% is never closed"),
                _ => ("#}", "{# opens a comment that is never closed"),
            };
            let (tag, mut next) = after.split_once(close).ok_or(SyntaxError(line, unclosed))?;
            let code = tag.trim_matches(['-', '+']).trim();
            template.has_logic |=
                tag.starts_with('-') || tag.ends_with('-') || close != "}}" || tag.contains('\n');
            match close {
                "}}" if code.is_empty() || code.starts_with(['.', '$']) => {
                    return Err(SyntaxError(line, "what stands between {{ and }} is not a jinja expression"));
                }
                "}}" => {
                    template.outline += "value";
                    // Anything but a plain lookup may render as YAML of its own.
                    template.has_logic |= !regex!(r#"^[A-Za-z_][A-Za-z0-9_.\[\]'"-]*$"#).is_match(code);
                    template.expressions.push((line, code.to_owned()));
                }
                "%}" if code == "raw" => {
                    let end = regex!(r"\{%[-+]?\s*endraw\s*[-+]?%\}").find(next);
                    let end = end.ok_or(SyntaxError(line, "{% raw %} is never closed"))?;
                    template.outline += &next[..end.start()];
                    next = &next[end.end()..];
                }
                "%}" => {
                    let name = code.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
                    if !STATEMENTS.split(' ').any(|statement| statement == name) {
                        return Err(SyntaxError(
                            line,
                            "what stands between {% and %} is not a jinja statement",
                        ));
                    }
                }
                _ => {}
            }
            template.outline += &"\n".repeat(newlines(tag));
            line += newlines(&after[..after.len() - next.len()]);
            rest = next;
            // The tag may have ended inside a string of its own, and then we have lost our place.
            if close != "#}" && ['"', '\''].iter().any(|quote| tag.matches(*quote).count() % 2 == 1) {
                template.has_logic = true;
                break;
            }
        }
        template.outline += rest;
        Ok(template)
    }
}

fn newlines(text: &str) -> usize {
    text.bytes().filter(|byte| *byte == b'\n').count()
}
