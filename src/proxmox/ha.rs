//! A VM under Proxmox HA: its resource, and what holds it to some hosts. That is a group on Proxmox 8, and a rule on 9.

use std::collections::BTreeSet;

use http::Method;
use serde::{Deserialize, de::IgnoredAny};

use super::{Client, Host, Request, Result, Vmid, scalar};

const COMMENT: &str = "Managed by Cluster API";

/// What HA has on one VM.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct HaState {
    pub has_rules: bool,
    pub is_resource: bool,
    /// The resource is active and, on Proxmox 8, is in a group.
    pub is_managed: bool,
    /// The hosts of the group or rule that was asked for by name, if it exists.
    pub hosts: Option<BTreeSet<Host>>,
    /// Another rule holds the VM to hosts, and Proxmox allows only one.
    pub has_other_rule: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum HaChange {
    /// HA ignores the resource until it is activated.
    AddResource(Vmid),
    Activate {
        vmid: Vmid,
        group: Option<String>,
    },
    SetGroup {
        name: String,
        hosts: BTreeSet<Host>,
        is_new: bool,
    },
    SetRule {
        name: String,
        vmid: Vmid,
        hosts: BTreeSet<Host>,
        is_new: bool,
    },
    DeleteGroup(String),
    DeleteRule(String),
}

/// A group or a rule, or a resource with the name of its group.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    #[serde(alias = "group", alias = "rule", deserialize_with = "scalar::text")]
    name: Option<String>,
    sid: String,
    state: Option<String>,
    nodes: Option<String>,
    resources: String,
}

fn sid(vmid: Vmid) -> String {
    format!("vm:{vmid}")
}

fn join(hosts: &BTreeSet<Host>) -> String {
    hosts.iter().map(Host::as_str).collect::<Vec<_>>().join(",")
}

impl Client {
    /// What HA has on the VM, and under `name` as a group or rule.
    pub(crate) async fn ha_state(&self, vmid: Vmid, name: &str) -> Result<HaState> {
        let has_rules = self.version().await?.major >= 9;
        let resources: Vec<Row> = self.call(Request::get("/cluster/ha/resources").for_proof()).await?;
        let route = if has_rules { "/cluster/ha/rules" } else { "/cluster/ha/groups" };
        let rows: Vec<Row> = self.call(Request::get(route).for_proof()).await?;
        let (own, others): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.name.as_deref() == Some(name));
        // A host may be followed by its priority.
        let host = |entry: &String| Host::from(entry.split(':').next().unwrap_or_default());
        let hosts = |row: &&Row| {
            scalar::split_list(row.nodes.as_deref().unwrap_or_default()).iter().map(host).collect()
        };
        let holds_vm =
            |row: &&Row| row.nodes.is_some() && scalar::split_list(&row.resources).contains(&sid(vmid));
        let resource = resources.iter().find(|row| row.sid == sid(vmid));
        Ok(HaState {
            has_rules,
            is_resource: resource.is_some(),
            is_managed: resource.is_some_and(|row| {
                row.state.as_deref() != Some("ignored") && (has_rules || row.name.is_some())
            }),
            hosts: own.first().map(hosts),
            has_other_rule: others.iter().any(holds_vm),
        })
    }

    pub(crate) async fn change_ha(&self, change: &HaChange) -> Result<()> {
        let request = match change {
            HaChange::AddResource(vmid) => Request::post("/cluster/ha/resources")
                .param("sid", sid(*vmid))
                .param("comment", COMMENT)
                .param("state", "ignored"),
            HaChange::Activate { vmid, group } => Request::new(Method::PUT, "/cluster/ha/resources/{sid}")
                .arg(sid(*vmid))
                .param("state", "started")
                .param_if("group", group.as_ref()),
            HaChange::SetGroup { name, hosts, is_new } => match is_new {
                true => Request::post("/cluster/ha/groups").param("group", name).param("comment", COMMENT),
                false => Request::new(Method::PUT, "/cluster/ha/groups/{group}").arg(name),
            }
            .param("nodes", join(hosts))
            .param("restricted", 1),
            HaChange::SetRule { name, vmid, hosts, is_new } => match is_new {
                true => Request::post("/cluster/ha/rules").param("rule", name).param("comment", COMMENT),
                false => Request::new(Method::PUT, "/cluster/ha/rules/{rule}").arg(name),
            }
            .param("type", "node-affinity")
            .param("resources", sid(*vmid))
            .param("nodes", join(hosts))
            .param("strict", 1),
            HaChange::DeleteGroup(name) => {
                Request::new(Method::DELETE, "/cluster/ha/groups/{group}").arg(name)
            }
            HaChange::DeleteRule(name) => Request::new(Method::DELETE, "/cluster/ha/rules/{rule}").arg(name),
        };
        self.call::<IgnoredAny>(request).await.map(drop)
    }
}
