//! What a machine pool does with its members, and what it says of them. No I/O.

mod member;
mod plan;
mod record;
mod summary;
#[cfg(test)]
mod tests;

pub use self::{
    member::{Blueprint, Member, Phase, Trouble},
    plan::{Goal, Plan, Removal, plan},
    record::Record,
    summary::summary,
};
