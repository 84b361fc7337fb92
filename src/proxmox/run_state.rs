//! What a VM's guest is doing. Proxmox calls a VM `running` whenever QEMU has a process; QEMU's own state says more.

#[derive(Clone, Debug, PartialEq)]
pub enum RunState {
    Running,
    Stopped,
    /// QEMU has a process and the guest stands still, with QEMU's name for that: `paused`, `io-error` and others.
    Halted(String),
}

impl RunState {
    /// From QEMU's state, and the lock on the VM's config.
    pub(super) fn new(state: &str, lock: Option<&str>) -> Self {
        match (state, lock) {
            // To back up a VM that is off, Proxmox starts QEMU and not the guest.
            ("stopped", _) | ("prelaunch", Some("backup")) => Self::Stopped,
            ("running" | "inmigrate" | "finish-migrate" | "postmigrate" | "save-vm" | "restore-vm", _) => {
                Self::Running
            }
            // These tasks pause a guest for a moment, and resume it themselves.
            ("paused", Some("backup" | "migrate" | "snapshot")) => Self::Running,
            _ => Self::Halted(state.to_owned()),
        }
    }

    /// QEMU's state, if the guest stands still.
    pub fn halted(&self) -> Option<&str> {
        match self {
            Self::Halted(state) => Some(state),
            Self::Running | Self::Stopped => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_passing_state_is_no_halt_and_an_unknown_one_is() {
        let halted = |state: &str| RunState::Halted(state.into());
        for (state, lock, expected) in [
            ("postmigrate", Some("migrate"), RunState::Running),
            ("paused", Some("snapshot"), RunState::Running),
            ("paused", None, halted("paused")),
            ("prelaunch", Some("backup"), RunState::Stopped),
            ("prelaunch", None, halted("prelaunch")),
            ("io-error", Some("backup"), halted("io-error")),
            ("watchdog", None, halted("watchdog")),
        ] {
            assert_eq!(RunState::new(state, lock), expected, "{state}");
        }
    }
}
