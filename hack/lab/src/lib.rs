//! Real Kubernetes and Cluster API around a simulated Proxmox.
