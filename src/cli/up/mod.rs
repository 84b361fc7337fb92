//! `capve up`: from a Proxmox password to Ready Nodes. It plans, asks, acts and follows.
//!
//! All that it decides is kept in the cluster's objects, and every step can be done again, so Ctrl-C loses nothing.

mod baking;
mod changes;
mod choices;
mod cluster;
mod extras;
mod flags;
mod follow;
mod plan;
mod planning;
mod provider;
mod rollout;
mod token;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use self::{
    changes::Recipe,
    extras::{Cni, Extras},
    flags::Flags,
    plan::Plan,
    rollout::End,
    token::Access,
};
use super::{
    access,
    ask::{Ask, Stop, say},
    management::{self, Management},
    store::Store,
    survey::Survey,
    values,
};
use crate::{api::units::Span, proxmox::privileges::quote};

/// Make a cluster, or change it, and follow it until its Nodes are Ready
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  capve up demo                                    ask for what is needed
  capve up demo --workers 3 --worker-memory 8Gi    change only that
  capve up demo --dry-run --endpoint 192.0.2.10    print the objects, for GitOps

Exit status: 0 the Nodes are Ready, 1 a check or the bake has failed or the cluster does not get there,
2 could not run, 130 you stopped it.")]
pub struct Args {
    /// The cluster's name
    #[arg(value_parser = values::cluster_name)]
    name: String,
    /// Ask nothing: take the flags and the defaults, and never guess an address
    #[arg(short, long)]
    yes: bool,
    /// Print the objects and change nothing; needs neither Proxmox nor a management cluster
    #[arg(long)]
    dry_run: bool,
    /// Where to write the new cluster's kubeconfig [default: NAME.kubeconfig]
    #[arg(long, value_name = "FILE")]
    write_kubeconfig: Option<PathBuf>,
    /// How long to follow the cluster
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = |text: &str| Span(text.into()).duration())]
    timeout: Duration,
    /// The image of capve's manager, if that is to be installed
    #[arg(long, value_parser = provider::image_name)]
    image: Option<String>,
    /// With no kubeconfig, make a management cluster with kind
    #[arg(long, conflicts_with = "context")]
    kind: bool,
    #[command(flatten)]
    management: Management,
    #[command(flatten)]
    login: access::Args,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    extras: Extras,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let ask = Ask::new(self.yes);
        let outcome = if self.dry_run { self.print_objects(ask).await } else { Box::pin(self.up(ask)).await };
        outcome.unwrap_or_else(Stop::report)
    }

    async fn print_objects(&self, ask: Ask) -> Result<ExitCode, Stop> {
        let store = self.management.connect().await.map(Store::new);
        let namespace = store
            .as_ref()
            .map_or(self.management.namespace(), |store| Ok(store.client.default_namespace()))?
            .to_owned();
        let reached = async {
            let store = store?;
            management::ask(store.client.apiserver_version()).await.map(|_| store)
        };
        let store = match reached.await {
            Err(error) if self.management.is_chosen() => return Err(error.into()),
            store => store.ok(),
        };
        let old = self.stored_recipe(store.as_ref()).await?;
        let new = self.recipe(store.as_ref(), &namespace, old.as_ref(), &Survey::default(), ask).await?;
        if !planning::is_feasible(&new, None, None, false).await? {
            return Ok(ExitCode::FAILURE);
        }
        say(match (&store, &old) {
            (None, _) => "No management cluster is at hand, so these are the objects of a new cluster.",
            (Some(_), None) => "These are the objects of a new cluster.",
            (Some(_), Some(_)) => {
                "These are the objects of the cluster that exists, without its earlier add-ons and edits by hand."
            }
        });
        if let Some(baked) = &new.blueprint.baked {
            say(format_args!(
                "They need the VM template {}: `capve bake` with the same flags makes it.",
                baked.name
            ));
        }
        if self.extras.csi {
            say("The CSI plugin is left out, since a dry run makes no token for it.");
        }
        let addons = self.addons(old.as_ref(), &new).await?;
        let addons =
            addons.iter().flat_map(|addon| addon.objects(&new.blueprint)).map(|object| new.labelled(object));
        let objects: Vec<_> = addons.chain(new.objects()).collect();
        Ok(super::print(&serde_saphyr::to_string_multiple(&objects).map_err(|error| error.to_string())?))
    }

    async fn up(&self, ask: Ask) -> Result<ExitCode, Stop> {
        let kubeconfig =
            self.write_kubeconfig.clone().unwrap_or_else(|| format!("{}.kubeconfig", self.name).into());
        follow::check_kubeconfig_path(&self.name, &kubeconfig)?;
        let store = self.management_cluster(ask).await?;
        let old = self.stored_recipe(store.as_ref()).await?;
        if old.is_none() && self.management.context() == Some(follow::admin_context(&self.name)) {
            return Err(format!("the kubeconfig is that of {} itself: give the management cluster's, with --kubeconfig or KUBECONFIG", self.name).into());
        }
        let access = Access::find(
            store.as_ref(),
            &self.name,
            old.as_ref().map(|old| &old.blueprint),
            &self.login,
            ask,
        )
        .await?;
        let plan = self.plan(store.as_ref(), old, &access, ask).await?;
        let is_unchanged = plan.old.as_ref().is_some_and(|old| old.blueprint == plan.new.blueprint);
        if !is_unchanged
            && !planning::is_feasible(
                &plan.new,
                access.credentials(),
                plan.token.as_ref(),
                plan.old.is_some(),
            )
            .await?
        {
            return Ok(ExitCode::FAILURE);
        }
        say(format_args!("\n{plan}"));
        if !ask.confirm("Go on?", true)? {
            return Err(Stop::Interrupted);
        }
        let store = match store {
            Some(store) => store,
            None => {
                provider::start_kind(&self.management)?;
                Store::new(self.management.connect().await?)
            }
        };
        if !self.prepare(&store, &plan, &access).await? {
            say(format_args!(
                "The cluster is as it was. Mend that, and run the same `capve up {}` again.",
                self.name
            ));
            return Ok(ExitCode::FAILURE);
        }
        self.carry_out(&store, &plan).await?;
        self.follow(&store, &plan.new, &kubeconfig).await
    }

    /// `None` if kind is to make one.
    async fn management_cluster(&self, ask: Ask) -> Result<Option<Store>, Stop> {
        const OFFER: &str = "There is no kubeconfig. Run Cluster API in a kind cluster on this computer?";
        match (self.management.connect().await, self.management.context()) {
            (_, Some(context)) if self.kind && context != format!("kind-{}", provider::KIND_CLUSTER) => {
                Err(format!("--kind is for when there is no kubeconfig, and the context {context} is current: leave it out, or give a new --kubeconfig").into())
            }
            (Ok(client), _) => Ok(Some(Store::new(client))),
            (Err(_), None) if self.kind || ask.is_interactive() && ask.confirm(OFFER, true)? => Ok(None),
            (Err(error), None) => Err(format!("{error}, or have kind make one with --kind").into()),
            (Err(error), Some(_)) => Err(error.into()),
        }
    }

    /// Makes what the cluster's objects rely on: the providers, the token and the VM template. False if the bake fails.
    async fn prepare(&self, store: &Store, plan: &Plan, access: &Access) -> Result<bool, Stop> {
        let (recipe, cluster) = (&plan.new, &plan.new.blueprint);
        plan.missing.install(&self.management)?;
        cluster::ensure_namespace(store).await?;
        // A token's secret is shown once, so each is stored the moment that it is made.
        if let Some(secret) = access.secret(cluster, plan.token.as_ref()).await? {
            store.apply(&recipe.labelled(secret)).await?;
        }
        let Some(bake) = &plan.bake else { return Ok(true) };
        baking::carry_out(bake, cluster, token::stored(store, &self.name).await?).await
    }

    async fn carry_out(&self, store: &Store, plan: &Plan) -> Result<(), Stop> {
        let (recipe, cluster) = (&plan.new, &plan.new.blueprint);
        for object in plan.addons.iter().flat_map(|addon| addon.objects(cluster)) {
            store.apply(&recipe.labelled(object)).await?;
        }
        if let Some(csi) = &plan.csi {
            let token = csi.session.make_token(&csi.token).await?;
            let [installer, config] = extras::csi_addons(cluster, &token, &csi.storage);
            let [secret, set] = config.objects(cluster);
            // The Secret with the token is the sign that this is done, so it comes last.
            for object in
                installer.objects(cluster).into_iter().chain([set, token::with_own_token(secret, &token)])
            {
                store.apply(&recipe.labelled(object)).await?;
            }
        }
        cluster::write(store, plan.old.as_ref(), recipe, &self.flags).await
    }

    async fn follow(&self, store: &Store, recipe: &Recipe, kubeconfig: &Path) -> Result<ExitCode, Stop> {
        let (name, has_cni) = (&self.name, recipe.cni != Cni::None);
        say(format_args!(
            "The cluster goes on by itself from here. After Ctrl-C, `capve up {name}` follows it again.\n"
        ));
        let end = follow::until_ready(store, name, has_cni, self.timeout).await?;
        let has_kubeconfig = follow::write_kubeconfig(store, name, kubeconfig).await?;
        let (news, code) = match end {
            End::Ready => {
                cluster::prune_templates(store, name).await?;
                let nodes =
                    if has_cni { "are Ready" } else { "have joined, and turn Ready once there is a CNI" };
                (format!("The Nodes of {name} {nodes}."), ExitCode::SUCCESS)
            }
            End::Stuck(why) => {
                let next = format!(
                    "Mend that and run `capve up {name}` again, or give up with `capve down {name}`."
                );
                (format!("capve: {}\n{next}", why.trim_end()), ExitCode::FAILURE)
            }
        };
        say(format_args!("\n{news}"));
        if has_kubeconfig {
            say(format_args!("  kubectl --kubeconfig {} get nodes", quote(&kubeconfig.to_string_lossy())));
        }
        Ok(code)
    }
}
