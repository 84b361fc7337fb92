//! The controllers under faults, in process and on a simulated clock. See `docs/testing.md`.

mod every_step;
mod field;
mod life;
pub mod rig;
mod sweep;
