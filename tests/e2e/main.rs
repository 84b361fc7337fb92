//! The provider's binary against real Kubernetes, real Cluster API and `pve-sim`. See `docs/lab.md`.

/// Makes one test for each major version of Proxmox from a function of the same name.
macro_rules! on_proxmox_8_and_9 {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn proxmox_8() {
                capve_lab::scenario().proxmox(pve_sim::Version::V8).run(super::$test);
            }

            #[test]
            fn proxmox_9() {
                capve_lab::scenario().proxmox(pve_sim::Version::V9).run(super::$test);
            }
        }
    )+};
}

mod adopt;
mod balancer;
mod capacity;
mod contract;
mod credentials;
mod dead_host;
mod failover;
mod flavors;
mod groups;
mod guest;
mod guest_load_balancer;
mod install;
mod install_token;
mod lifecycle;
mod maintenance;
mod manager;
mod moving;
mod observability;
mod orphans;
mod pool;
mod provider_id;
mod remediation;
mod schema;
mod scripts;
mod status;
mod substitution;
mod support;
#[path = "../offline/terminal.rs"]
mod terminal;
mod up;
mod upgrade;
