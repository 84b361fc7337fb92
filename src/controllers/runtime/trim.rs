//! What the caches leave out of the kinds that there are thousands of. A pass reads its own object whole.

use crate::{
    api::{
        ConditionType, PveCluster, PveMachine, PveMachinePool, PveMachinePoolTemplate, PveMachineStatus,
        PveMachineTemplate,
    },
    capi::{self, Cluster, IpAddressClaim, Machine, MachinePool},
    load_balancer::machine::is_load_balancer,
};

pub(super) trait Trim {
    fn trim(&mut self) {}
}

impl Trim for Machine {
    fn trim(&mut self) {
        let Some(status) = &mut self.status else { return };
        status.conditions.retain(|condition| Self::CONDITIONS_READ.contains(&condition.type_.as_str()));
        for condition in status.conditions.iter_mut().filter(|condition| condition.status == "True") {
            (condition.reason, condition.message) = Default::default();
        }
    }
}

/// A pool follows its members' status, and a PveCluster its load balancer's. Of other machines, the gauges count
/// `Ready`, and a change of the addresses wakes the PveCluster that has a load balancer.
impl Trim for PveMachine {
    fn trim(&mut self) {
        if capi::owner_name::<PveMachinePool>(self).is_some() || is_load_balancer(self) {
            return;
        }
        self.status = self.status.take().map(
            |PveMachineStatus { initialization, addresses, mut conditions, .. }| {
                conditions.retain(|condition| condition.type_ == <&str>::from(ConditionType::Ready));
                PveMachineStatus { initialization, addresses, conditions, ..PveMachineStatus::default() }
            },
        );
    }
}

impl Trim for Cluster {}
impl Trim for MachinePool {}
impl Trim for IpAddressClaim {}
impl Trim for PveCluster {}
impl Trim for PveMachinePool {}
impl Trim for PveMachineTemplate {}
impl Trim for PveMachinePoolTemplate {}
