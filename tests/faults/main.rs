//! The controllers under faults, in process and on a simulated clock. See `docs/testing.md`.

mod life;
pub mod rig;
