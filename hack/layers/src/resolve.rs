//! Follows a path through the crate's modules, so that a re-export or an alias hides no import.

use crate::scan::{Crate, Segments};

/// How many re-exports are followed in a row. The limit ends a circle such as `use serde;`.
const MAX_HOPS: usize = 8;

impl Crate {
    /// The modules that `path`, written in `from`, takes a name from: the one that it spells, then those
    /// behind each re-export. A path into another crate leads no further than `from`.
    pub fn providers(&self, from: &[String], path: &[String]) -> Vec<Segments> {
        let (mut here, mut path, mut providers) = (from.to_vec(), path.to_vec(), Vec::new());
        for _ in 0..MAX_HOPS {
            let (module, rest) = self.descend(here, &path);
            providers.push(module.clone());
            let Some(next) = self.behind_import(&module, rest) else { break };
            (here, path) = (module, next);
        }
        providers
    }

    /// The last module that `path` spells, and the segments after it.
    fn descend<'p>(&self, mut here: Segments, path: &'p [String]) -> (Segments, &'p [String]) {
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => here.clear(),
                "self" => {}
                "super" => here.truncate(here.len().saturating_sub(1)),
                name if self.has_submodule(&here, name) => here.push(name.to_owned()),
                _ => return (here, &path[index..]),
            }
        }
        (here, &[])
    }

    /// `path` spelled out, if `module` has its first name from an import.
    fn behind_import(&self, module: &Segments, path: &[String]) -> Option<Segments> {
        let (names, (name, rest)) = (self.modules.get(module)?, path.split_first()?);
        if let Some(origin) = names.imported.get(name) {
            return Some([origin, rest].concat());
        }
        let offers_name = |glob: &&Segments| {
            let (source, unknown) = self.descend(module.clone(), glob);
            unknown.is_empty() && self.has_name(&source, name)
        };
        names.globs.iter().find(offers_name).map(|glob| [glob, path].concat())
    }

    fn has_name(&self, module: &Segments, name: &str) -> bool {
        let names = self.modules.get(module);
        self.has_submodule(module, name)
            || names.is_some_and(|names| names.defined.contains(name) || names.imported.contains_key(name))
    }

    fn has_submodule(&self, module: &[String], name: &str) -> bool {
        self.modules.contains_key(&[module, &[name.to_owned()]].concat())
    }
}
