//! Which module may import which. `docs/architecture.md` says what each is for.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use crate::{
    Sources,
    scan::{Crate, module_of},
};

/// From top to bottom. A module may import those on later lines, and none on its own line.
type Layers = &'static [&'static [&'static str]];

const CRATE: Layers = &[
    &["cli"],
    &["manager"],
    &["controllers::runtime"],
    &["controllers::cluster", "controllers::machine", "controllers::pool", "controllers::template"],
    &["controllers::shared"],
    &["addons", "adopt", "bake", "doctor", "overview"],
    &["blueprint"],
    &["pool", "load_balancer"],
    &["remediation", "inheritance"],
    &["vm"],
    &["datacenter"],
    &["bootstrap"],
    &["proxmox"],
    &["metrics"],
    &["capi"],
    &["api", "seed", "time"],
];

/// The order within `vm`.
const VM: Layers = &[
    &["vm::pass", "vm::status", "vm::orphans"],
    &["vm::plan"],
    &["vm::placement", "vm::ownership", "vm::stranded"],
    &["vm::record"],
    &["vm::spec"],
];

/// These files only name and re-export modules, so they belong to no layer.
const INDEXES: [&str; 3] = ["lib.rs", "main.rs", "controllers/mod.rs"];

/// A module of this name keeps released paths working for other crates.
const RELEASED: &str = "released";

/// Only the `mod.rs` beside such a module may re-export from it, and these files.
const RE_EXPORTERS: [&str; 1] = ["vm/placement/mod.rs"];

pub struct Violation {
    pub file: PathBuf,
    pub line: usize,
    pub message: String,
}

pub fn check(sources: &Sources) -> Vec<Violation> {
    let (mut found, mut violations) = (Crate::default(), Vec::new());
    for (file, text) in sources {
        let mut report = |line, message| violations.push(Violation { file: file.clone(), line, message });
        if let Err(error) = found.add(file, text) {
            report(error.span().start().line, format!("this is not Rust: {error}"));
        }
        let module = module_of(file);
        if !is_exempt(file) && layer_of(CRATE, &module).is_none() {
            report(1, format!("{} is in no layer: add it to hack/layers/src/rules.rs", module.join("::")));
        }
    }
    // An import is reported once, and not again at every use of its name.
    let mut reported = BTreeSet::new();
    for mention in found.mentions.iter().filter(|mention| !is_exempt(&mention.file)) {
        let providers = found.providers(&mention.module, &mention.path);
        if let Some(why) = providers.iter().find_map(|provider| objection(&mention.file, provider))
            && reported.insert((&mention.file, why.clone()))
        {
            let message = format!("{}: {why}", mention.path.join("::"));
            violations.push(Violation { file: mention.file.clone(), line: mention.line, message });
        }
    }
    violations
}

fn is_exempt(file: &Path) -> bool {
    INDEXES.iter().any(|index| file == Path::new(index))
        || file.file_stem().is_some_and(|stem| stem == RELEASED)
}

/// Why `file` may not take a name from the module `provider`.
fn objection(file: &Path, provider: &[String]) -> Option<String> {
    let importer = module_of(file);
    if let Some(depth) = provider.iter().position(|segment| segment == RELEASED) {
        let may_re_export = file.ends_with("mod.rs") && importer == provider[..depth]
            || RE_EXPORTERS.iter().any(|name| file == Path::new(name));
        let released = provider[..=depth].join("::");
        return (!may_re_export)
            .then(|| format!("{released} is for other crates; use the item's present path"));
    }
    if provider == ["controllers"] {
        let (own, _) = layer_of(CRATE, &importer)?;
        let top = CRATE.iter().position(|line| line.iter().any(|name| name.starts_with("controllers::")))?;
        return (own >= top).then(|| {
            "controllers/mod.rs re-exports for the layers above it; name the module that has the item"
                .to_owned()
        });
    }
    [CRATE, VM].into_iter().find_map(|layers| {
        let ((own_line, own), (other_line, other)) =
            (layer_of(layers, &importer)?, layer_of(layers, provider)?);
        let place = if other_line == own_line { "beside" } else { "above" };
        (own != other && other_line <= own_line)
            .then(|| format!("{own} may not import {other}, which is {place} it; move what both need down"))
    })
}

/// The line of `layers` that `module` is on, and the entry that it falls under.
fn layer_of(layers: Layers, module: &[String]) -> Option<(usize, &'static str)> {
    let holds = |entry: &&str| {
        entry.split("::").enumerate().all(|(at, part)| module.get(at).is_some_and(|own| own == part))
    };
    layers.iter().enumerate().find_map(|(line, entries)| Some((line, entries.iter().copied().find(holds)?)))
}
