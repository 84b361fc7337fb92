//! Tests that need at most pve-sim.

mod generated;
