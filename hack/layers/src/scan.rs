//! Finds the paths that a source file mentions, and the names that its modules have.
//!
//! It reads tokens and not a syntax tree, so it sees inside macro calls too. Comments are no tokens, and a
//! doc comment is a string.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, LexError, TokenStream, TokenTree};

/// The parts of a path between its `::`. A module's path starts below `crate`.
pub type Segments = Vec<String>;

const ITEM_KEYWORDS: [&str; 7] = ["const", "enum", "fn", "static", "struct", "trait", "type"];

#[derive(Default)]
pub struct Crate {
    pub modules: BTreeMap<Segments, Names>,
    pub mentions: Vec<Mention>,
}

/// The names in one module, apart from its submodules.
#[derive(Default)]
pub struct Names {
    pub defined: BTreeSet<String>,
    pub imported: BTreeMap<String, Segments>,
    /// The paths that are imported with `::*`.
    pub globs: Vec<Segments>,
}

/// A path as it is written in `module`.
pub struct Mention {
    pub file: PathBuf,
    pub line: usize,
    pub module: Segments,
    pub path: Segments,
}

/// The module that a file holds.
pub fn module_of(file: &Path) -> Segments {
    let mut module: Segments =
        file.with_extension("").iter().map(|part| part.display().to_string()).collect();
    let is_root = module == ["lib"] || module == ["main"];
    module.pop_if(|last| is_root || last == "mod");
    module
}

impl Crate {
    pub fn add(&mut self, file: &Path, text: &str) -> Result<(), LexError> {
        Scanner { found: self, file, module: module_of(file) }.scan(text.parse()?);
        Ok(())
    }
}

struct Scanner<'a> {
    found: &'a mut Crate,
    file: &'a Path,
    module: Segments,
}

impl Scanner<'_> {
    fn scan(&mut self, stream: TokenStream) {
        self.found.modules.entry(self.module.clone()).or_default();
        let tokens = Vec::from_iter(stream);
        let mut rest = tokens.as_slice();
        while !rest.is_empty() {
            rest = self.step(rest);
        }
    }

    /// Reads what `tokens` begin with, and gives those that are left.
    fn step<'t>(&mut self, tokens: &'t [TokenTree]) -> &'t [TokenTree] {
        use TokenTree::{Group, Ident};
        match tokens {
            // `pub(in crate::vm)` imports nothing.
            [Ident(word), Group(scope), rest @ ..]
                if word == "pub" && scope.delimiter() == Delimiter::Parenthesis =>
            {
                rest
            }
            [Ident(word), Ident(name), Group(body), rest @ ..] if word == "mod" => {
                self.module.push(name.to_string());
                self.scan(body.stream());
                self.module.pop();
                rest
            }
            // `use<'a>` is a bound on a return type.
            [Ident(word), rest @ ..] if word == "use" && !starts_with(rest, "<") => {
                let end = rest.iter().position(|token| is_punct(token, ';')).unwrap_or(rest.len());
                self.use_tree(Segments::new(), &rest[..end]);
                &rest[end..]
            }
            [Ident(word), Ident(name), ..] if ITEM_KEYWORDS.iter().any(|keyword| word == keyword) => {
                self.names().defined.insert(name.to_string());
                &tokens[1..]
            }
            [first @ Ident(_), rest @ ..] if starts_with(rest, "::") => {
                let (mut path, mut rest) = (vec![first.to_string()], rest);
                while let [_, _, Ident(next), after @ ..] = rest
                    && starts_with(rest, "::")
                {
                    path.push(next.to_string());
                    rest = after;
                }
                self.mention(first, path);
                rest
            }
            [Group(group), rest @ ..] => {
                self.scan(group.stream());
                rest
            }
            _ => &tokens[1..],
        }
    }

    /// Reads one branch of a `use`, such as `a::{b, c as d, e::*}`, which stands under `path`.
    fn use_tree(&mut self, mut path: Segments, tokens: &[TokenTree]) {
        let Some(last) = tokens.last() else { return };
        let words =
            tokens.iter().filter(|token| matches!(token, TokenTree::Ident(_))).map(ToString::to_string);
        let words: Vec<_> = words.collect();
        let mut halves = words.split(|word| word == "as");
        path.extend_from_slice(halves.next().unwrap_or_default());
        let alias = halves.next().and_then(<[_]>::first);

        if let TokenTree::Group(branches) = last {
            for branch in Vec::from_iter(branches.stream()).split(|token| is_punct(token, ',')) {
                self.use_tree(path.clone(), branch);
            }
            return;
        }
        if is_punct(last, '*') {
            self.names().globs.push(path.clone());
        } else if let Some(name) = alias.or(path.iter().rfind(|segment| *segment != "self")) {
            self.names().imported.insert(name.clone(), path.clone());
        }
        self.mention(last, path);
    }

    fn mention(&mut self, at: &TokenTree, path: Segments) {
        let (file, module) = (self.file.to_owned(), self.module.clone());
        self.found.mentions.push(Mention { file, line: at.span().start().line, module, path });
    }

    fn names(&mut self) -> &mut Names {
        self.found.modules.entry(self.module.clone()).or_default()
    }
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}

fn starts_with(tokens: &[TokenTree], marks: &str) -> bool {
    marks
        .chars()
        .enumerate()
        .all(|(index, mark)| tokens.get(index).is_some_and(|token| is_punct(token, mark)))
}
