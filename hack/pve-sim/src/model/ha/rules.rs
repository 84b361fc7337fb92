//! Which HA rules contradict themselves or each other. The manager ignores those.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::State;
use crate::{Affinity, HaRule};

/// The complaints about each rule, by its name.
type Complaints<'a> = BTreeMap<&'a str, Vec<String>>;

fn blame<'a>(complaints: &mut Complaints<'a>, rules: &[&'a HaRule], text: &str) {
    for rule in rules {
        let texts = complaints.entry(&rule.name).or_default();
        if !texts.iter().any(|known| known == text) {
            texts.push(text.into());
        }
    }
}

/// `vmids`, and every VM that a chain of positive rules keeps with them.
pub(super) fn kept_together(rules: &[&HaRule], mut vmids: BTreeSet<u32>) -> BTreeSet<u32> {
    let reaches_further = |rule: &HaRule, vmids: &BTreeSet<u32>| {
        rule.affinity == Affinity::Together && !rule.vmids.is_disjoint(vmids) && !rule.vmids.is_subset(vmids)
    };
    while let Some(rule) = rules.iter().find(|rule| reaches_further(rule, &vmids)) {
        vmids.extend(&rule.vmids);
    }
    vmids
}

fn host_rules_of<'a>(rules: &[&'a HaRule], vmids: &BTreeSet<u32>) -> Vec<&'a HaRule> {
    rules.iter().copied().filter(|rule| rule.hosts().is_some() && !rule.vmids.is_disjoint(vmids)).collect()
}

fn check_resource_rule<'a>(complaints: &mut Complaints<'a>, rules: &[&'a HaRule], rule: &'a HaRule) {
    if rule.vmids.len() < 2 {
        blame(complaints, &[rule], "rule is ineffective as there are less than two resources");
    }
    let paired = host_rules_of(rules, &rule.vmids);
    let has_ranks = |hosts: &BTreeMap<String, u32>| hosts.values().min() != hosts.values().max();
    if paired.iter().filter_map(|rule| rule.hosts()).any(has_ranks) {
        blame(complaints, &[rule], "resources are in node affinity rules with multiple priorities");
        let text = "resources are in a resource affinity rule and cannot be in a node affinity rule with multiple \
            priorities";
        blame(complaints, &paired, text);
    }
}

fn check_positive_rule<'a>(complaints: &mut Complaints<'a>, rules: &[&'a HaRule], rule: &'a HaRule) {
    let together = kept_together(rules, rule.vmids.clone());
    for other in rules.iter().filter(|other| other.affinity == Affinity::Apart) {
        if other.vmids.intersection(&together).count() > 1 {
            blame(
                complaints,
                &[rule],
                "rule shares two or more resources with a negative resource affinity rule",
            );
            blame(
                complaints,
                &[other],
                "rule shares two or more resources with a positive resource affinity rule",
            );
        }
    }
    let paired = host_rules_of(rules, &together);
    if paired.len() > 1 {
        blame(complaints, &[rule], "resources are in multiple node affinity rules");
        let text = "at least one resource is in a positive resource affinity rule and there are other resources \
            in at least one other node affinity rule already";
        blame(complaints, &paired, text);
    }
}

fn check_negative_rule<'a>(
    complaints: &mut Complaints<'a>,
    rules: &[&'a HaRule],
    rule: &'a HaRule,
    known_hosts: usize,
) {
    if rule.vmids.len() > known_hosts {
        blame(complaints, &[rule], "rule defines more resources than available nodes");
    }
    let paired = host_rules_of(rules, &rule.vmids);
    let hosts = BTreeSet::from_iter(paired.iter().filter_map(|rule| rule.hosts()).flat_map(BTreeMap::keys));
    let held = rule.vmids.iter().filter(|vmid| paired.iter().any(|rule| rule.vmids.contains(vmid)));
    if hosts.len() < held.count() {
        let text = "two or more resources are restricted to less nodes than available to the resources";
        blame(complaints, &[rule], text);
        let text = "at least one resource is in a negative resource affinity rule and this rule would restrict \
            these to less nodes than available to the resources";
        blame(complaints, &paired, text);
    }
}

impl State {
    /// What would be wrong with `rules` in this cluster.
    pub fn complaints_about<'a>(&self, rules: &'a [HaRule]) -> Complaints<'a> {
        let rules = Vec::from_iter(rules.iter().filter(|rule| !rule.disabled));
        let known_hosts = if self.ha_has_run() { self.hosts.len() } else { 0 };
        let mut complaints = Complaints::new();
        for rule in rules.iter().copied() {
            match rule.affinity {
                Affinity::Hosts { .. } => {
                    for vmid in
                        rule.vmids.iter().filter(|vmid| host_rules_of(&rules, &[**vmid].into()).len() > 1)
                    {
                        let text = format!(
                            "resource '{}' is already used in another node affinity rule",
                            self.sid(*vmid)
                        );
                        blame(&mut complaints, &[rule], &text);
                    }
                    continue;
                }
                Affinity::Together => check_positive_rule(&mut complaints, &rules, rule),
                Affinity::Apart => check_negative_rule(&mut complaints, &rules, rule, known_hosts),
            }
            check_resource_rule(&mut complaints, &rules, rule);
        }
        complaints
    }

    pub(super) fn rules_in_force(&self) -> Vec<&HaRule> {
        let complaints = self.complaints_about(&self.ha_rules);
        self.ha_rules.iter().filter(|rule| !rule.disabled && !complaints.contains_key(&*rule.name)).collect()
    }
}
