//! `capve bake --list` and `--prune`.

use std::process::ExitCode;

use comfy_table::{Table, presets::NOTHING};
use kube::ResourceExt;
use serde_json::json;

use super::follow::hosts;
use crate::{
    bake::{Catalog, Template},
    cli::{
        Output,
        ask::{Ask, Stop, say},
        management::{self, Error, Management},
        print,
        store::Store,
    },
    proxmox::{Client, Credentials},
    vm::spec::source::Selector,
};

const API_VERSION: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";
/// The kinds that may name a template, and where.
const SOURCES: [(&str, &str); 6] = [
    ("PveMachineTemplate", "/spec/template/spec/source/template"),
    ("PveMachinePool", "/spec/template/source/template"),
    ("PveMachinePoolTemplate", "/spec/template/spec/template/source/template"),
    ("PveMachine", "/spec/source/template"),
    ("PveCluster", "/spec/loadBalancer/machine/source/template"),
    ("PveClusterTemplate", "/spec/template/spec/loadBalancer/machine/source/template"),
];
/// How many users of a template the table names.
const NAMED: usize = 2;

pub(super) async fn list(
    credentials: Credentials,
    management: Option<&Management>,
    output: Output,
) -> Result<ExitCode, Stop> {
    let mut catalog = Catalog::read(&Client::connect(credentials)?).await?;
    if let Err(error) = add_objects(&mut catalog, management).await {
        say(format_args!("Only VMs are counted as users, since {error}."));
    }
    if !catalog.offline_hosts.is_empty() {
        say(format_args!("Offline, and so not looked at: {}.", hosts(&catalog.offline_hosts)));
    }
    Ok(print(&match output {
        Output::Json => format!("{:#}\n", json!(catalog)),
        Output::Text if catalog.templates.is_empty() => "No template has been baked.\n".into(),
        Output::Text => table(&catalog.templates),
    }))
}

pub(super) async fn prune(
    credentials: Credentials,
    management: Option<&Management>,
    ask: Ask,
) -> Result<ExitCode, Stop> {
    let client = Client::connect(credentials)?;
    let shown = unused(&client, management).await?;
    if shown.is_empty() {
        say("No baked template is unused.");
        return Ok(ExitCode::SUCCESS);
    }
    say(table(&shown));
    if !ask.confirm("Remove these?", false)? {
        return Err(Stop::Interrupted);
    }
    // A cluster may have been made while the question stood.
    let still_unused = if ask.is_interactive() { unused(&client, management).await? } else { shown.clone() };
    let mut code = ExitCode::SUCCESS;
    for Template { at, name, .. } in
        still_unused.iter().filter(|it| shown.iter().any(|other| other.at == it.at))
    {
        match Template::remove(&client, at, name).await {
            Ok(()) => say(format_args!("Removed {name}, {at}.")),
            Err(error) => {
                say(format_args!("capve: cannot remove {name}, {at}: {error}"));
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

/// Fails wherever a user may have been missed.
async fn unused(client: &Client, management: Option<&Management>) -> Result<Vec<Template>, Stop> {
    let mut catalog = Catalog::read(client).await?;
    if !catalog.offline_hosts.is_empty() {
        let offline = hosts(&catalog.offline_hosts);
        return Err(
            format!("VMs on an offline host may use any template: prune when {offline} is back").into()
        );
    }
    add_objects(&mut catalog, management).await.map_err(|error| {
        let mend = "Give the --kubeconfig of the cluster that runs capve, or --vms-only";
        format!("cannot tell which templates are named by objects: {error}. {mend}")
    })?;
    catalog.templates.retain(|template| template.used_by.is_empty());
    Ok(catalog.templates)
}

/// Adds to each template's users the objects that name it. A group that is scaled to zero has no VM to show for it.
async fn add_objects(catalog: &mut Catalog, management: Option<&Management>) -> Result<(), Error> {
    let Some(management) = management else { return Ok(()) };
    let store = Store::new(management.connect().await?).within(None);
    for (kind, pointer) in SOURCES {
        // A cluster that lacks our kinds is the wrong one, so that is an error too.
        for object in management::ask(store.api((API_VERSION, kind)).list(&Default::default())).await? {
            let selector =
                object.data.pointer(pointer).and_then(|it| serde_json::from_value(it.clone()).ok());
            let Some(selector) = selector.and_then(|selector| Selector::new(&selector).ok()) else {
                continue;
            };
            let namespace = object.namespace().unwrap_or_default();
            for template in catalog.templates.iter_mut().filter(|template| template.is_selected_by(&selector))
            {
                template.used_by.push(format!("{kind} {namespace}/{}", object.name_any()));
            }
        }
    }
    Ok(())
}

fn table(templates: &[Template]) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(["NAME", "HOST", "VMID", "STORAGE", "USED BY"]);
    for Template { name, at, storage, is_finished, used_by, .. } in templates {
        let users = match used_by.len() {
            0 if !is_finished => "nothing: its bake did not finish".into(),
            0 => "nothing".into(),
            1..=NAMED => used_by.join(", "),
            all => format!("{} and {} more", used_by[..NAMED].join(", "), all - NAMED),
        };
        table.add_row([name.clone(), at.host.to_string(), at.vmid.to_string(), storage.clone(), users]);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}
