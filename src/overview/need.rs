//! Which reasons need a person. `docs/status.md` has the same table.

use std::time::Duration;

use strum::IntoEnumIterator;

use crate::api::{
    Reason,
    pool::{PoolFailure, PoolProgress},
};

/// How long trouble that often passes by itself is given to do so.
const PATIENCE: Duration = Duration::from_secs(5 * 60);
/// How many failures in a row show that trying again does not help.
pub(super) const REPEATS: u32 = 3;

/// When a state needs a person.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Need {
    Never,
    IfItLasts,
    IfItRepeats,
    Now,
}

impl Need {
    pub fn is_due(self, lasted: Duration, failed_attempts: u32) -> bool {
        match self {
            Self::Never => false,
            Self::IfItLasts => lasted >= PATIENCE,
            Self::IfItRepeats => failed_attempts >= REPEATS,
            Self::Now => true,
        }
    }

    /// For a reason of a PveMachine or a PveCluster. One from a later release is given time.
    pub fn of(reason: &str) -> Self {
        use Reason::*;
        let Ok(reason) = reason.parse() else { return Self::IfItLasts };
        match reason {
            Ready | Available | VMRunning | BootstrapSucceeded | NodeJoined | BootstrapNotChecked
            | Paused | NotPaused => Self::Never,
            // Each of these ends by a deadline, or waits for an object that gives its own reason.
            Deleting
            | WaitingForClusterInfrastructure
            | WaitingForBootstrapData
            | WaitingForBootstrap
            | LoadBalancerReplacing => Self::Never,
            // A machine goes back and forth between these two while its attempts fail.
            VMCreating | VMCreateFailed => Self::IfItRepeats,
            WaitingForOwner
            | WaitingForAddress
            | ProxmoxUnreachable
            | ProxmoxError
            | HostUnreachable
            | VMLocked
            | VMDeleteFailed
            | LoadBalancerNotServing
            | KubernetesError => Self::IfItLasts,
            BootstrapProviderFailed
            | BootstrapDataInvalid
            | CredentialsInvalid
            | PermissionDenied
            | InvalidConfiguration
            | WaitingForCapacity
            | VMStopped
            | VMPaused
            | VMHalted
            | VMNotFound
            | VMOwnershipUnclear
            | RecordInvalid
            | BootstrapFailed
            | BootstrapTimedOut
            | AddressChanged
            | LoadBalancerUnmanageable => Self::Now,
        }
    }

    /// For a reason of a PveMachinePool. `None` if it only sums up what the members say for themselves.
    pub fn of_pool(reason: &str) -> Option<Self> {
        use {PoolFailure::*, PoolProgress::*};
        let failures = PoolFailure::iter().map(|failure| {
            let need = match failure {
                InvalidConfiguration | MachinesRefused => Some(Self::Now),
                KubernetesError => Some(Self::IfItLasts),
                MachinesUnhealthy => Some(Self::Never),
                MachinesFailedBootstrap | MachinesInTrouble => None,
            };
            (<&str>::from(failure), need)
        });
        let progress = PoolProgress::iter().map(|progress| {
            let need = match progress {
                WaitingForOwner => Some(Self::IfItLasts),
                WaitingForMachines | RollingOut | ScalingDown | Deleting => Some(Self::Never),
                Ready => None,
            };
            (progress.into(), need)
        });
        failures
            .chain(progress)
            .find(|(name, _)| *name == reason)
            .map_or(Some(Self::IfItLasts), |(_, need)| need)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_reason_in_the_row_of_its_need() {
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/status.md")).unwrap();
        let documented = |reason: &str| {
            let has = |row: &str| {
                manual.lines().any(|line| line.starts_with(row) && line.contains(&format!("`{reason}`")))
            };
            let rows = [
                ("| At once |", Need::Now),
                ("| After 5 minutes |", Need::IfItLasts),
                ("| After 3 failed attempts |", Need::IfItRepeats),
            ];
            rows.into_iter().find(|(row, _)| has(row)).map_or(Need::Never, |(_, need)| need)
        };
        for reason in Reason::iter().map(<&str>::from) {
            assert_eq!(documented(reason), Need::of(reason), "{reason}");
        }
        for reason in PoolFailure::iter().map(<&str>::from).chain(PoolProgress::iter().map(<&str>::from)) {
            assert_eq!(documented(reason), Need::of_pool(reason).unwrap_or(Need::Never), "{reason}");
        }
    }
}
