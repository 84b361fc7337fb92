//! Writes a `Node` as YAML. A serde crate would drop its comments and quote clusterctl's expressions.

use super::node::Node;
use crate::seed::yaml::quote;

/// A line of a `Node::Verbatim` that starts with this stays at the left margin, and loses the mark.
pub(super) const AT_MARGIN: char = '\0';

const WIDTH: usize = 90;

pub(super) fn document(node: &Node) -> String {
    block(node).iter().map(|line| format!("{}\n", line.trim_start_matches(AT_MARGIN))).collect()
}

/// The lines of a map or a list.
fn block(node: &Node) -> Vec<String> {
    match node {
        Node::Map(fields) => {
            fields.iter().flat_map(|(key, value)| entry(&format!("{key}:"), value)).collect()
        }
        Node::List(items) => items.iter().flat_map(|item| entry("-", item)).collect(),
        _ => Vec::new(),
    }
}

/// The lines of a field or an item, where `lead` is its key or its dash.
fn entry(lead: &str, node: &Node) -> Vec<String> {
    let under =
        |first: String, rest: Vec<String>| [first].into_iter().chain(rest.into_iter().map(indent)).collect();
    match node {
        Node::Noted(comment, node) => {
            comment.lines().map(|line| format!("# {line}")).chain(entry(lead, node)).collect()
        }
        Node::Switched(switch, node) => entry(&format!("{switch}{lead}"), node),
        Node::Verbatim(yaml) => format!("{lead} {yaml}").lines().map(str::to_owned).collect(),
        Node::Text(text) if is_literal(text) => {
            under(format!("{lead} |"), text.lines().map(Into::into).collect())
        }
        Node::Text(text) if is_foldable(text) => under(format!("{lead} >-"), fold(text)),
        _ => match inline(node, lead == "-") {
            Some(yaml) => vec![format!("{lead} {yaml}")],
            None if lead == "-" => {
                let mut lines = block(node);
                under(format!("- {}", lines.remove(0)), lines)
            }
            None => under(lead.to_owned(), block(node)),
        },
    }
}

fn indent(line: String) -> String {
    if line.is_empty() || line.starts_with(AT_MARGIN) { line } else { format!("  {line}") }
}

/// The one-line form of a scalar, a short list of scalars or, as an item, a short map of them.
fn inline(node: &Node, is_item: bool) -> Option<String> {
    let flow = |open, parts: Option<Vec<String>>, close| {
        Some(format!("{open}{}{close}", parts?.join(", "))).filter(|yaml| yaml.len() < WIDTH - 20)
    };
    match node {
        Node::List(items) => flow('[', items.iter().map(scalar).collect(), ']'),
        Node::Map(fields) if is_item || fields.is_empty() => {
            let field = |(key, value): &(String, Node)| Some(format!("{key}: {}", scalar(value)?));
            flow('{', fields.iter().map(field).collect(), '}')
        }
        _ => scalar(node),
    }
}

fn scalar(node: &Node) -> Option<String> {
    let is_plain = |text: &str| {
        regex::regex!("^[A-Za-z/][A-Za-z0-9_./-]*$").is_match(text)
            && !regex::regex!("(?i)^(y|n|yes|no|on|off|true|false|null)$").is_match(text)
    };
    match node {
        Node::Bool(value) => Some(value.to_string()),
        Node::Number(value) => Some(value.to_string()),
        Node::Text(text) if is_plain(text) => Some(text.clone()),
        Node::Text(text) if !is_literal(text) => Some(quote(text)),
        _ => None,
    }
}

/// Whether `|` keeps the text exactly.
fn is_literal(text: &str) -> bool {
    regex::regex!("^[!-~][ -~\n]*[!-~]\n$").is_match(text)
}

/// Whether the text is long, and `>-` keeps it exactly. An expression's value could break a folded line.
fn is_foldable(text: &str) -> bool {
    text.len() > WIDTH && !text.contains("${") && regex::regex!("^[!-~]+( [!-~]+)+$").is_match(text)
}

fn fold(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::blueprint::node::{list, map};

    proptest! {
        #[test]
        fn any_text_is_read_back(text in "(?s).{0,8}|[a-z:#'\" \n-]{0,9}|([!-~]{1,9} ){20}x\n?|no|Null|0644") {
            let tree = map! { "a": &text, "b": list![&text], "c": list![map! { "d": &text, "e": list![&text] }] };
            let read: Value = serde_saphyr::from_str(&document(&tree)).unwrap();
            prop_assert_eq!(read, tree.to_json());
        }
    }
}
