//! Tests that need at most pve-sim.

mod corpus;
mod diagnose;
mod generated;
mod haproxy;
