//! Text that stays text in every guest's YAML reader.

/// A double-quoted scalar in printable ASCII. Guests read YAML 1.1, which finds booleans, dates and
/// base-60 numbers in plain scalars, and line breaks in characters that JSON leaves unescaped.
pub(crate) fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            '\n' => quoted.push_str("\\n"),
            ' '..='~' => quoted.push(character),
            _ => quoted.push_str(&format!("\\U{:08X}", u32::from(character))),
        }
    }
    quoted + "\""
}

/// A one-line sequence of quoted scalars.
pub(crate) fn list<T: ToString>(items: &[T]) -> String {
    let items: Vec<_> = items.iter().map(|item| quote(&item.to_string())).collect();
    format!("[{}]", items.join(", "))
}
