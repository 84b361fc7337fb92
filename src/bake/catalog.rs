//! Finding baked templates and the VMs that were made from them, by live reads: the inventory lags.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::convert::await_task;
use crate::{
    api::{State, conditions::one_line},
    datacenter::Vm,
    proxmox::{self, Client, Error, ErrorKind, Host, Inventory, VmRef, VmRow, Vmid},
    vm::spec::source::Selector,
};

/// How the line starts by which we know a template as ours. Users have these stored, so keys may only be added.
const MARKER_PREFIX: &str = "capve-baked:";
/// How a builder VM's name starts. A template gets its own name last, so one with this name is unfinished.
pub(super) const BUILDER_PREFIX: &str = "capve-bake-";
const READS_AT_ONCE: usize = 4;

/// One copy of a baked template.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Template {
    pub name: String,
    pub kubernetes_version: String,
    #[serde(flatten)]
    pub at: VmRef,
    pub storage: String,
    /// False if its bake was killed at the last step. No machine can use it then.
    pub is_finished: bool,
    /// The VMs that were cloned from any copy, and the objects that name it.
    pub used_by: Vec<String>,
    #[serde(skip)]
    vm: Vm,
}

impl Template {
    /// The line for the notes of the VM `vmid`. A clone or a restore copies it, but gets another VMID.
    pub(super) fn marker(vmid: Vmid, name: &str, version: &str) -> String {
        format!("{MARKER_PREFIX} vmid={vmid} name={name} version={version}")
    }

    /// `None` for all that we have not baked. A template that a person has renamed is theirs from then on.
    pub(super) fn of(vm: &Vm) -> Option<Self> {
        let notes = vm.config.get("description").filter(|_| vm.config.flag("template"))?;
        let words =
            notes.lines().find_map(|line| line.trim().strip_prefix(MARKER_PREFIX))?.split_whitespace();
        let fields: BTreeMap<_, _> = words.filter_map(|word| word.split_once('=')).collect();
        let (name, actual_name) = (*fields.get("name")?, vm.config.get("name")?);
        let is_ours = *fields.get("vmid")? == vm.at.vmid.to_string()
            && (actual_name == name || actual_name.starts_with(BUILDER_PREFIX));
        is_ours.then(|| Self {
            name: one_line(name),
            kubernetes_version: one_line(fields.get("version").unwrap_or(&"")),
            at: vm.at.clone(),
            storage: Vec::from_iter(vm.config.disk_storages()).join(", "),
            is_finished: actual_name == name,
            used_by: Vec::new(),
            vm: vm.clone(),
        })
    }

    /// Whether a machine whose spec has `selector` would be cloned from this.
    pub fn is_selected_by(&self, selector: &Selector) -> bool {
        selector.accepts(&self.vm)
    }

    /// A clone inherits the tag. One whose machine is replaced needs the template again, even if its disks do not.
    /// A builder has the tag too, so the copies that a bake has finished are safe while it makes the others.
    fn is_source_of(&self, vm: &Vm) -> bool {
        let base = format!("base-{}-disk-", self.at.vmid);
        let is_linked = vm
            .config
            .drives()
            .iter()
            .filter_map(|drive| drive.volume())
            .any(|it| it.as_str().contains(&base));
        let has_tag = vm.config.tags().iter().any(|tag| tag.eq_ignore_ascii_case(&self.name));
        Self::of(vm).is_none() && (is_linked || (has_tag && self.is_finished))
    }

    /// Destroys the template at `at`, if a live read shows that it is a baked one called `name`.
    pub async fn remove(client: &Client, at: &VmRef, name: &str) -> proxmox::Result<()> {
        client.require_quorum().await?;
        let vm = Vm { at: at.clone(), config: client.config(at).await? };
        if Self::of(&vm).is_none_or(|template| template.name != name) {
            return Err(Error::new(ErrorKind::Other, format!("{at} is no longer the template {name}")));
        }
        await_task(client, Some(client.destroy(at, false).await?)).await
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Catalog {
    pub templates: Vec<Template>,
    /// Their templates and VMs could not be read.
    #[serde(rename = "offlineHosts")]
    pub offline_hosts: Vec<Host>,
    #[serde(skip)]
    vms: Vec<Vm>,
}

impl Catalog {
    /// Every baked template, with the VMs that use it. This reads every VM's config.
    pub async fn read(client: &Client) -> proxmox::Result<Self> {
        let inventory = client.inventory().await?;
        inventory.check_quorum()?;
        Self::read_rows(client, &inventory, |_| true).await
    }

    /// The same without the users, on `host` or on all. What was made or renamed in the last seconds is listed by its
    /// old name, or by none.
    pub(super) async fn of_templates(
        client: &Client,
        inventory: &Inventory,
        host: Option<&Host>,
    ) -> proxmox::Result<Self> {
        let may_be_one = |row: &VmRow| {
            host.is_none_or(|host| row.at.host == *host)
                && (row.is_template || row.name.as_ref().is_none_or(|name| name.starts_with(BUILDER_PREFIX)))
        };
        Self::read_rows(client, inventory, may_be_one).await
    }

    async fn read_rows(
        client: &Client,
        inventory: &Inventory,
        is_wanted: impl Fn(&VmRow) -> bool,
    ) -> proxmox::Result<Self> {
        let rows =
            inventory.vms.values().filter(|row| !row.is_container && inventory.is_online(&row.at.host));
        let reads = stream::iter(rows.filter(|row| is_wanted(row))).map(async |row| {
            match client.config(&row.at).await {
                Err(error) if error.kind == ErrorKind::NotOnHost && client.is_free(row.at.vmid).await? => {
                    Ok(None)
                }
                config => config.map(|config| Some(Vm { at: row.at.clone(), config })),
            }
        });
        let vms: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Self::new(vms.into_iter().flatten().collect(), inventory.offline().cloned().collect()))
    }

    pub(super) fn new(vms: Vec<Vm>, offline_hosts: Vec<Host>) -> Self {
        let mut templates: Vec<_> = vms.iter().filter_map(Template::of).collect();
        for template in &mut templates {
            let users = vms.iter().filter(|vm| template.is_source_of(vm));
            template.used_by = users.map(|vm| vm.at.to_string()).collect();
        }
        templates.sort_by_key(|template| (template.name.clone(), template.at.host.clone()));
        Self { templates, offline_hosts, vms }
    }

    /// The copies that machines would find under `name`. One of another's would be cloned just the same, so it is an error.
    pub(super) fn copies_of(&self, name: &str) -> Result<Vec<&Vm>, State> {
        let selector = Selector::Name(name.to_owned());
        let copies: Vec<_> = self.vms.iter().filter(|vm| selector.accepts(vm)).collect();
        match copies.iter().find(|vm| Template::of(vm).is_none()) {
            Some(Vm { at, .. }) => Err(State::invalid(format!(
                "{at} is a template called {name}, and capve did not bake it: rename or remove it"
            ))),
            None => Ok(copies),
        }
    }
}
