//! `capve up`: from a Proxmox password to Ready Nodes. It plans, asks, acts and follows.
//!
//! All that it decides is kept in the cluster's objects, and every step can be done again, so Ctrl-C loses nothing.

mod changes;
mod choices;
mod cluster;
mod extras;
mod flags;
mod follow;
mod plan;
mod provider;
mod rollout;
mod survey;
mod token;
mod values;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use self::{
    changes::Recipe, choices::Choices, extras::Extras, flags::Flags, plan::Plan, provider::Missing,
    rollout::End, survey::Survey, token::Access,
};
use super::{
    access::{self, Session},
    ask::{Ask, Stop, say},
    management::{self, Management},
    store::{SECRET, Store},
};
use crate::{addons::Addon, api::units::Span, doctor, proxmox::Client};

/// Make a cluster, or change it, and follow it until its Nodes are Ready
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  capve up demo                                    ask for what is needed
  capve up demo --workers 3 --worker-memory 8Gi    change only that
  capve up demo --dry-run --endpoint 192.0.2.10    print the objects, for GitOps

Exit status: 0 the Nodes are Ready, 1 the cluster does not get there, 2 could not run.")]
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
        // A cluster that exists is printed as it is, with the flags' changes.
        let store = self.management.connect().await.ok().map(Store::new);
        let reachable = match &store {
            Some(store) if management::ask(store.client.apiserver_version()).await.is_ok() => Some(store),
            _ => None,
        };
        let old = self.stored_recipe(reachable).await?;
        let new = self.recipe(store.as_ref(), old.as_ref(), &Survey::default(), ask).await?;
        let addons = self.extras.addons(&new.blueprint, Some(&new.cni)).await?;
        if self.extras.csi {
            say("The CSI plugin is left out, since a dry run makes no token for it.");
        }
        let addons =
            addons.iter().flat_map(|addon| addon.objects(&new.blueprint)).map(|object| new.labelled(object));
        let objects: Vec<_> = addons.chain(new.objects()).collect();
        Ok(super::print(&serde_saphyr::to_string_multiple(&objects).map_err(|error| error.to_string())?))
    }

    async fn up(&self, ask: Ask) -> Result<ExitCode, Stop> {
        let store = self.management_cluster(ask).await?;
        let old = self.stored_recipe(store.as_ref()).await?;
        let access = Access::find(store.as_ref(), &self.name, old.is_some(), &self.login, ask).await?;
        let (plan, csi_session) = self.plan(store.as_ref(), old, &access, ask).await?;
        if !is_feasible(&plan, &access).await? {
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
        self.carry_out(&store, &plan, &access, csi_session.as_ref()).await?;
        self.follow(&store, &plan.new).await
    }

    /// `None` if kind is to make one.
    async fn management_cluster(&self, ask: Ask) -> Result<Option<Store>, Stop> {
        const OFFER: &str = "There is no kubeconfig. Run Cluster API in a kind cluster on this computer?";
        match self.management.connect().await {
            Ok(client) => Ok(Some(Store::new(client))),
            Err(error @ management::Error::NoKubeconfig(_)) => {
                match self.kind || ask.is_interactive() && ask.confirm(OFFER, true)? {
                    true => Ok(None),
                    false => Err(format!("{error}, or have kind make one with --kind").into()),
                }
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn stored_recipe(&self, store: Option<&Store>) -> Result<Option<Recipe>, Stop> {
        match store {
            Some(store) => cluster::stored_recipe(store, &self.name).await,
            None => Ok(None),
        }
    }

    async fn recipe(
        &self,
        store: Option<&Store>,
        old: Option<&Recipe>,
        survey: &Survey,
        ask: Ask,
    ) -> Result<Recipe, Stop> {
        let choices = Choices { flags: &self.flags, survey, ask };
        let cni = self.extras.cni.clone().or(old.map(|old| old.cni.clone())).unwrap_or("flannel".into());
        let mut blueprint = match old {
            Some(old) => choices.changed_cluster(&old.blueprint)?,
            None => {
                let namespace =
                    store.map_or(self.management.namespace(), |store| store.client.default_namespace());
                choices.new_cluster(&self.name, namespace).await?
            }
        };
        blueprint.kube_vip.services |= self.extras.services.is_some();
        let new = Recipe { blueprint, cni };
        if let Some((old, store)) = old.zip(store) {
            old.check_change(&new)?;
            if let Some(wanted) = self.flags.kubernetes_version {
                changes::check_upgrade(&cluster::running_versions(store, &self.name).await?, wanted)?;
            }
        }
        Ok(new)
    }

    /// Only reads. Beside the plan it gives the login that the CSI plugin's token needs, if `access` is none.
    async fn plan(
        &self,
        store: Option<&Store>,
        old: Option<Recipe>,
        access: &Access,
        ask: Ask,
    ) -> Result<(Plan, Option<Session>), Stop> {
        let survey = match (&old, store) {
            (Some(_), _) => Survey::default(),
            (None, store) => {
                let taken = match store {
                    Some(store) => cluster::endpoints_in_use(store).await,
                    None => Vec::new(),
                };
                Survey::read(
                    &Client::connect(access.credentials().clone())?,
                    &self.flags.allowed_hosts,
                    taken,
                )
                .await?
            }
        };
        let mut new = self.recipe(store, old.as_ref(), &survey, ask).await?;
        if old.is_none() {
            new.blueprint.proxmox.credentials_secret = Some(token::secret_name(&self.name));
        }
        let cluster = &new.blueprint;
        // An installer must not run twice, but a manifest that is named again may be a newer one.
        let is_fetched = self.extras.cni.is_some() && new.cni.contains(['/', '.']);
        let installs_cni = old.as_ref().is_none_or(|old| old.cni != new.cni || is_fetched);
        let addons = self.extras.addons(cluster, installs_cni.then_some(&new.cni)).await?;

        let has_csi = match store.filter(|_| self.extras.csi) {
            Some(store) => store.get(SECRET, &Addon::object_name(&self.name, "csi")).await?.is_some(),
            None => false,
        };
        let (mut csi, mut csi_session) = (None, None);
        if self.extras.csi && !has_csi {
            let storage = cluster
                .proxmox
                .storage
                .clone()
                .ok_or("--csi needs a storage for its volumes: give --storage".to_owned())?;
            let session = match access {
                Access::Password(session) => session,
                _ => csi_session.insert(self.login.log_in(ask).await?),
            };
            csi = Some((
                session.plan_csi(&self.name, &storage, cluster.proxmox.resource_pool.as_deref()).await?,
                storage,
            ));
        }
        let plan = Plan {
            management: match store {
                Some(_) => self.management.describe().await,
                None => format!("a new kind cluster called {}", provider::KIND_CLUSTER),
            },
            missing: Missing::find(store, cluster.network.addresses.is_some(), self.image.as_deref(), ask)
                .await?,
            token: access.plan(cluster).await?,
            csi,
            old,
            new,
            addons,
        };
        Ok((plan, csi_session))
    }

    async fn carry_out(
        &self,
        store: &Store,
        plan: &Plan,
        access: &Access,
        csi_session: Option<&Session>,
    ) -> Result<(), Stop> {
        let (recipe, cluster) = (&plan.new, &plan.new.blueprint);
        plan.missing.install(&self.management)?;
        cluster::ensure_namespace(store).await?;
        // A token's secret is shown once, so each is stored the moment that it is made.
        if let Some(secret) = access.secret(cluster, plan.token.as_ref()).await? {
            store.apply(&recipe.labelled(secret)).await?;
        }
        let mut objects: Vec<_> = plan.addons.iter().flat_map(|addon| addon.objects(cluster)).collect();
        let session = if let Access::Password(session) = access { Some(session) } else { csi_session };
        if let Some(((wanted, storage), session)) = plan.csi.as_ref().zip(session) {
            let token = session.make_token(wanted).await?;
            let [secret, set] = extras::csi_addon(cluster, &token, storage).objects(cluster);
            // The Secret is the sign that this is done, so it comes last.
            objects.splice(..0, [set, token::with_own_token(secret, &token)]);
        }
        for object in objects {
            store.apply(&recipe.labelled(object)).await?;
        }
        cluster::write(store, plan.old.as_ref(), recipe, &self.flags).await
    }

    async fn follow(&self, store: &Store, recipe: &Recipe) -> Result<ExitCode, Stop> {
        let (name, has_cni) = (&self.name, recipe.cni != "none");
        say(format_args!(
            "\nThe cluster goes on by itself from here. After Ctrl-C, `capve up {name}` follows it again.\n"
        ));
        let end = follow::until_ready(store, name, has_cni, self.timeout).await?;
        let path = self.write_kubeconfig.clone().unwrap_or_else(|| format!("{name}.kubeconfig").into());
        let has_kubeconfig = follow::write_kubeconfig(store, name, &path).await?;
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
            say(format_args!(
                "  export KUBECONFIG={}",
                crate::proxmox::privileges::quote(&path.to_string_lossy())
            ));
        }
        Ok(code)
    }
}

/// Runs the doctor on what is planned, and prints what it objects to.
async fn is_feasible(plan: &Plan, access: &Access) -> Result<bool, Stop> {
    if plan.old.as_ref() == Some(&plan.new) {
        return Ok(true);
    }
    // The doctor is not to miss the Secret and the resource pool that come with the token.
    let mut cluster = plan.new.blueprint.clone();
    cluster.proxmox.credentials_secret = None;
    cluster.proxmox.resource_pool.take_if(|_| plan.token.is_some());
    let new_storage = plan.token.as_ref().and_then(|token| Some(token.storage.as_ref()?.name));
    let foreseen = doctor::Foreseen { new_storage, is_running: plan.old.is_some() };
    let report = doctor::examine_plan(access.credentials(), &cluster.objects(), &foreseen).await?;
    if !report.findings.is_empty() {
        say(format_args!("\n{report}"));
    }
    Ok(report.ok)
}
