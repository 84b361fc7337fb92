//! A stateful simulator of the Proxmox VE API.
