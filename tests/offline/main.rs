//! Tests that need at most pve-sim.

mod bake;
mod corpus;
mod corpus_variants;
mod diagnose;
mod doctor;
mod generated;
mod haproxy;
mod maintenance;
mod management;
mod manual;
mod orphans;
mod setup;
mod setup_questions;
mod setup_storage;
mod status;
mod stored;
mod terminal;
mod up;
