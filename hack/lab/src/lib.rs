//! Real Kubernetes and Cluster API around a simulated Proxmox. `docs/lab.md` is the manual.
//!
//! A [`scenario`] is handed a [`Lab`]: a namespace in a management [`Plane`], a [`Proxmox`] of its own, and a
//! [`Controller`] between the two. In [`real`] the guests are system containers, and become real Nodes.

mod agent;
mod api_server;
mod balancer;
mod capi;
mod capmox;
mod controller;
pub mod demo;
mod draft;
pub mod figures;
mod home;
mod ipam;
mod kube;
mod lab;
mod light;
mod object;
mod pki;
mod plane;
mod process;
mod proxmox;
pub mod pveum;
mod qemu;
pub mod real;
mod report;
mod sandbox;
mod scenario;
mod template;
mod wait;
mod workload;

pub use self::kube::Kube;
pub use balancer::Balancers;
pub use controller::Controller;
pub use draft::Draft;
pub use home::Home;
pub use lab::Lab;
pub use object::{Condition, Object, parse_manifests};
pub use plane::Plane;
pub use proxmox::Proxmox;
pub use qemu::{Exited, Image, QemuGuest};
pub use sandbox::{command, free_port, output, repository};
pub use scenario::{Scenario, scenario};
pub use template::Template;
pub use wait::eventually;
