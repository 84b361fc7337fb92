use crate::{Sources, rules::check};

const CRATE: [(&str, &str); 17] = [
    ("lib.rs", "pub use controllers::machine::Thing;"),
    ("api/mod.rs", ""),
    ("seed/mod.rs", ""),
    ("proxmox/mod.rs", ""),
    ("manager/mod.rs", ""),
    ("controllers/mod.rs", "pub use self::{runtime::run, shared::Context};"),
    ("controllers/runtime/mod.rs", ""),
    ("controllers/machine/mod.rs", ""),
    ("controllers/pool/mod.rs", ""),
    ("controllers/shared/mod.rs", ""),
    ("pool/mod.rs", ""),
    ("vm/mod.rs", "pub use self::{pass::Pass, record::Record, released::*};"),
    ("vm/released.rs", "pub type Old = crate::manager::New; pub mod old { pub use crate::pool::Plan; }"),
    ("vm/record.rs", ""),
    ("vm/pass/mod.rs", ""),
    ("vm/plan/mod.rs", ""),
    ("vm/spec/mod.rs", ""),
];

/// What is reported once `file` is added to a small crate that keeps the rules.
fn violations(file: &str, text: &str) -> Vec<String> {
    let files = CRATE.into_iter().chain([(file, text)]);
    let sources: Sources = files.map(|(file, text)| (file.into(), text.into())).collect();
    check(&sources).iter().map(|it| format!("{}:{}: {}", it.file.display(), it.line, it.message)).collect()
}

#[test]
fn an_import_that_points_up_or_across_is_caught_however_it_is_written() {
    let (up, across) = ("proxmox may not import vm", "controllers::pool may not import controllers::machine");
    for (file, text, expected) in [
        ("proxmox/a.rs", "use crate::vm::Record;", up),
        ("proxmox/a.rs", "use crate::{api::{A, B}, vm::{record::{C, D}, self as e}};", up),
        ("proxmox/a.rs", "pub use {std::fmt, crate::vm::*};", up),
        ("proxmox/a.rs", "use super::super::vm;", up),
        ("proxmox/mod.rs", "use super::vm;", up),
        ("proxmox/a.rs", "mod tests { use super::super::{super::vm::Record}; }", up),
        ("proxmox/a.rs", "fn f(a: Vec<crate::vm::Record>) {}", up),
        ("proxmox/a.rs", "fn f() { assert!(crate::vm::record::g::<u8>()); }", up),
        ("proxmox/a.rs", "macro_rules! m { () => { $crate::vm::Record } }", up),
        ("proxmox/a.rs", "fn f() -> impl Sized + use<> { crate::vm::g() }", up),
        ("proxmox/a.rs", "use crate as root; type A = root::vm::Record;", up),
        ("proxmox/a.rs", "use crate::*; type A = vm::Record;", up),
        ("api/a.rs", "use crate::seed::Seed;", "api may not import seed, which is beside it"),
        ("controllers/pool/a.rs", "use super::super::machine::A;", across),
        ("controllers/pool/a.rs", "use crate::Thing;", across),
        ("controllers/shared/a.rs", "use crate::controllers::pool;", "may not import controllers::pool"),
        ("controllers/pool/mod.rs", "use super::Context;", "controllers/mod.rs re-exports"),
        ("pool/a.rs", "use crate::controllers::Context;", "controllers/mod.rs re-exports"),
        ("vm/spec/a.rs", "use crate::vm::plan::Step;", "vm::spec may not import vm::plan"),
        ("vm/plan/a.rs", "use crate::vm::Pass;", "vm::plan may not import vm::pass"),
        ("vm/plan/a.rs", "use crate::vm; type A = vm::pass::Pass;", "vm::plan may not import vm::pass"),
        ("vm/record.rs", "use super::released::Old;", "vm::released is for other crates"),
        ("vm/plan/mod.rs", "use super::released::Old;", "vm::released is for other crates"),
        ("manager/mod.rs", "use crate::vm::Old;", "vm::released is for other crates"),
        ("manager/mod.rs", "use crate::vm::old::Plan;", "vm::released is for other crates"),
        ("newcomer.rs", "", "newcomer is in no layer"),
        ("controllers/newcomer/mod.rs", "", "controllers::newcomer is in no layer"),
        ("api/a.rs", "fn f() {", "this is not Rust"),
    ] {
        let found = violations(file, text);
        assert!(matches!(&found[..], [only] if only.contains(expected)), "{file}: {text}\n{found:#?}");
    }
}

#[test]
fn imports_that_point_down_and_mere_words_pass() {
    for (file, text) in [
        ("vm/pass/a.rs", "use crate::{api::A, proxmox::{self, B}, vm::{Record, plan, spec::*}};"),
        ("controllers/runtime/a.rs", "use super::super::{machine, pool, shared::Context};"),
        ("controllers/machine/a.rs", "use crate::pool; fn f() { pool::plan() }"),
        ("manager/mod.rs", "use crate::controllers::{self, Context}; fn f() { controllers::run() }"),
        ("api/a.rs", "//! [`crate::vm`]\n/// [`crate::vm::Record`]\nfn f() {} // crate::vm\n/* crate::vm */"),
        ("api/a.rs", r#"const A: &str = "use crate::vm::Record;";"#),
        ("api/a.rs", "use other::{pool, vm::Record}; use serde; fn f() { pool::g(serde::h()) }"),
        ("api/a.rs", "mod vm {} mod tests { use super::vm; }"),
        ("controllers/pool/a.rs", "pub(in crate::controllers) fn f() {}"),
        ("api/released.rs", "pub use crate::vm::{Old, Record};"),
        ("vm/placement/mod.rs", "pub use super::released::Old;"),
        ("main.rs", "use crate::manager;"),
    ] {
        assert_eq!(violations(file, text), [""; 0], "{file}: {text}");
    }
}

#[test]
fn a_violation_is_reported_once_with_its_line() {
    let found = violations("api/a.rs", "use crate::{\n    api::A,\n    vm,\n};\nfn f() { vm::g(vm::h()) }");
    let expected =
        "api/a.rs:3: crate::vm: api may not import vm, which is above it; move what both need down";
    assert_eq!(found, [expected]);
}
