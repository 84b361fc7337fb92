//! A Cluster API infrastructure provider for Proxmox VE.

mod addons;
mod adopt;
pub mod api;
mod bake;
mod blueprint;
pub mod bootstrap;
pub mod capi;
pub mod cli;
pub mod controllers;
pub mod datacenter;
pub mod doctor;
mod inheritance;
pub mod load_balancer;
pub mod manager;
pub mod metrics;
mod overview;
pub mod pool;
pub mod proxmox;
mod remediation;
pub mod seed;
mod time;
pub mod vm;
