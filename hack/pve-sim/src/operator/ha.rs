//! What an administrator does with `ha-manager`.

use crate::Actor::Operator;
use crate::{Error, HaGroup, HaRule, Sim};

impl Sim {
    /// HA's maintenance mode.
    pub fn set_maintenance(&self, host: &str, on: bool) -> Result<(), Error> {
        let mut state = self.state();
        state.host_mut(host)?.in_maintenance = on;
        state.ha.get_or_insert_default();
        drop(state);
        self.alert_ha_manager();
        Ok(())
    }

    pub fn set_ha(&self, vmid: u32, managed: bool) -> Result<(), Error> {
        self.set_ha_state(vmid, managed.then_some("started"))
    }

    /// Makes a VM an HA resource that the manager takes to be in this state already.
    pub fn set_ha_state(&self, vmid: u32, wanted: Option<&str>) -> Result<(), Error> {
        Ok(self.state().edit(vmid, &Operator, |vm| {
            vm.ha = wanted.map(Into::into);
            vm.ha_service.state =
                wanted.map(|wanted| if wanted == "started" { "started" } else { "stopped" });
            vm.ha_service.was_active = true;
        })?)
    }

    /// Sets an option of an HA resource, such as `group`, `failback` or `max_restart`.
    pub fn set_ha_option(&self, vmid: u32, key: &str, value: &str) -> Result<(), Error> {
        let mut state = self.state();
        if state.vm(vmid)?.ha.is_none() {
            return Err(Error::Invalid(format!("VM {vmid} is no HA resource")));
        }
        state.edit(vmid, &Operator, |vm| vm.ha_service.options.set(key, value))?;
        drop(state);
        self.alert_ha_manager();
        Ok(())
    }

    /// Adds an HA group, or replaces the one with its name.
    pub fn add_ha_group(&self, group: HaGroup) {
        self.state().ha_groups.insert(group.name.clone(), group);
        self.alert_ha_manager();
    }

    /// Adds an HA rule, or replaces the one with its name. It is not checked, and is ignored while it is invalid.
    pub fn add_ha_rule(&self, rule: HaRule) -> Result<(), Error> {
        if self.version().major() == 8 {
            return Err(Error::Invalid("Proxmox VE 8 has HA groups, and no rules".into()));
        }
        self.change(|state| {
            state.ha.get_or_insert_default();
            state.ha_rules.retain(|other| other.name != rule.name);
            state.ha_rules.push(rule);
        });
        self.alert_ha_manager();
        Ok(())
    }
}
