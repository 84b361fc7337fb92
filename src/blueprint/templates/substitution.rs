//! Expressions for clusterctl's substitution (drone/envsubst) that leave a template valid YAML.
//!
//! That language has no conditional, and applies only one function to a variable. Replacing within an empty variable
//! gives a conditional: `${IF_EMPTY/A/B}` is B if A is empty, and nothing if not.

use super::{Flavor, Variable, variables::Fallback};
use crate::blueprint::{node::Node, yaml::AT_MARGIN};

/// The comment at the top of a template. clusterctl takes a variable's default, or its lack, from its first use.
pub fn preamble(flavor: Flavor, variables: &[Variable]) -> String {
    let declare = |variable: Variable| match (variable, variable.fallback(flavor)) {
        // A value of several lines would run out of the comment.
        (Variable::VmSshKeys, _) => format!("${{#{variable}}} characters"),
        (Variable::ExtraCa, _) => format!("${{{variable}/${{{variable}}}/}}"),
        (Variable::IfEmpty, _) => format!(
            "${{{variable}:=leave it unset}}\n\
             # {variable}/A/B is B if A is empty, and nothing if not. Before a key, it turns that line into a comment."
        ),
        (_, Fallback::Nothing) => format!(r#"${{{variable}:=""}}"#),
        _ => value(flavor, variable),
    };
    let lines: String = variables.iter().map(|variable| format!("#   {}\n", declare(*variable))).collect();
    format!("# The variables, with their defaults:\n{lines}")
}

/// The variable's value or its default.
pub fn value(flavor: Flavor, variable: Variable) -> String {
    match variable.fallback(flavor) {
        Fallback::Required | Fallback::Nothing => format!("${{{variable}}}"),
        Fallback::Value(default) => format!("${{{variable}:={default}}}"),
        Fallback::Variable(other) => format!("${{{variable}:={}}}", value(flavor, other)),
    }
}

fn if_empty(tested: &str, then: &str) -> String {
    format!("${{{}/{tested}/{then}}}", Variable::IfEmpty)
}

/// A field that is left out unless the variable is set. A null would not do: server-side apply refuses it.
pub fn if_set(variable: Variable, node: Node) -> Node {
    Node::Switched(if_empty(&format!("${{{variable}}}"), "#"), Box::new(node))
}

/// A list from `a, b` or `[a, b]`: an opening bracket unless there is one, the value without its closing bracket,
/// and a closing bracket.
pub fn list(variable: Variable) -> Node {
    let own_bracket = format!("${{{variable}/${{{variable}/[/}}/}}");
    Node::Verbatim(format!("{}${{{variable}/]/}}]", if_empty(&own_bracket, "[")))
}

/// The variable with `separator` for each line break, for use in a block scalar, where no character is special.
///
/// The pattern is a real line break, so the expression goes on at the left margin. The `: 0`, which yields nothing,
/// makes that line a key to YAML. Nothing may follow in the document, since it would seem to belong to that key.
fn lines(variable: Variable, separator: &str) -> String {
    let nothing = format!("${{{}: 0}}", Variable::IfEmpty);
    format!("${{{variable}//\n{AT_MARGIN}/{}}}", if_empty(&nothing, separator))
}

/// The variable's lines as one text. The heading keeps that from being empty, which Cluster API refuses.
pub fn lines_as_text(variable: Variable) -> Node {
    let why = "What follows the variable's name indents its lines, and must end the document.";
    Node::Verbatim(format!("|\n  # {variable}\n  {}", lines(variable, "\n  "))).noted(why)
}

pub fn lines_as_list(variable: Variable) -> Node {
    let why = "What follows the variable's name makes an item of each line, and must end the document.";
    Node::List(vec![Node::Verbatim(format!("|-\n  {}", lines(variable, "\n- |-\n  "))).noted(why)])
}

/// PEM, which YAML will fold into one line. Its dashes go, or clusterctl would take them for a document's end.
pub fn folded_pem(variable: Variable) -> Node {
    format!("{variable}: ${{{variable}//-----/ }}").into()
}

/// `text` and the variable's value, or nothing if it has none.
pub fn suffix(variable: Variable, text: &str) -> String {
    format!("${{{variable}/${{{variable}:=-}}/{text}}}${{{variable}}}")
}

/// The Kubernetes version as part of an object's name, which cannot have a `+`.
pub fn version_in_name(flavor: Flavor) -> String {
    let variable = Variable::KubernetesVersion;
    let Fallback::Value(default) = variable.fallback(flavor) else { return value(flavor, variable) };
    format!("${{{variable}/+/-}}{}", if_empty(&format!("${{{variable}}}"), &default.replace('+', "-")))
}
