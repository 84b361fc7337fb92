//! Tests that need at most pve-sim.

mod corpus;
mod generated;
mod haproxy;
