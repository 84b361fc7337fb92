//! Working out the [`Plan`]. All of this only reads.

use super::{
    Args, baking,
    changes::{self, Recipe},
    choices::Choices,
    cluster,
    extras::{Cni, check_services},
    plan::{CsiPlan, Plan},
    provider::{self, Missing},
    token::{self, Access},
};
use crate::{
    addons::Addon,
    blueprint::Blueprint,
    cli::{
        access,
        ask::{Ask, Stop, say},
        store::{SECRET, Store},
        survey::Survey,
        values,
    },
    doctor,
    proxmox::{Client, Credentials},
};

/// In each of these, `store` is `None` where there is no management cluster yet.
impl Args {
    pub(super) async fn plan(
        &self,
        store: Option<&Store>,
        old: Option<Recipe>,
        access: &Access,
        ask: Ask,
    ) -> Result<Plan, Stop> {
        let (namespace, management, taken) = match store {
            Some(store) => (
                store.client.default_namespace(),
                self.management.describe().await,
                cluster::endpoints_in_use(store).await,
            ),
            None => (
                self.management.namespace()?,
                format!("a new kind cluster called {}", provider::KIND_CLUSTER),
                Vec::new(),
            ),
        };
        let survey = match access.credentials().filter(|_| old.is_none()) {
            Some(credentials) => {
                Survey::read(&Client::connect(credentials.clone())?, &self.flags.allowed_hosts, taken.clone())
                    .await?
            }
            None => Survey::default(),
        };
        let mut new = self.recipe(store, namespace, old.as_ref(), &survey, ask).await?;
        let endpoint = &new.blueprint.endpoint.host;
        if old.is_none() && taken.contains(endpoint) {
            return Err(
                format!("{endpoint} is the endpoint of another cluster: give another --endpoint").into()
            );
        }
        let bake = baking::plan(
            &mut new.blueprint,
            old.as_ref().map(|old| &old.blueprint),
            &self.flags.bake,
            access,
        )
        .await?;
        let differences = match old.clone().zip(store) {
            Some((old, store)) => cluster::with_live_counts(store, old, &self.flags).await?.differences(&new),
            None => {
                new.blueprint.proxmox.credentials_secret = Some(token::secret_name(&self.name));
                Vec::new()
            }
        };
        let proxmox = access.credentials().and_then(|credentials| credentials.urls.first()?.host_str());
        let proxmox = proxmox.map(|host| format!(", and Proxmox is at {host}")).unwrap_or_default();
        let chosen = new.blueprint.proxmox.storage.as_deref().filter(|_| self.flags.storage.is_none());
        Ok(Plan {
            disk_choice: chosen.and_then(|name| survey.explain_disks(name)),
            places: format!("The management cluster is {management}{proxmox}."),
            addons: self.addons(old.as_ref(), &new).await?,
            missing: Missing::find(
                store,
                new.blueprint.network.addresses.is_some(),
                self.image.as_deref(),
                ask,
            )
            .await?,
            token: access.plan(&new.blueprint).await?,
            csi: self.csi(store, &new.blueprint, access, ask).await?,
            bake,
            old,
            new,
            differences,
        })
    }

    pub(super) async fn stored_recipe(&self, store: Option<&Store>) -> Result<Option<Recipe>, Stop> {
        match store {
            Some(store) => cluster::stored_recipe(store, &self.name).await,
            None => Ok(None),
        }
    }

    pub(super) async fn recipe(
        &self,
        store: Option<&Store>,
        namespace: &str,
        old: Option<&Recipe>,
        survey: &Survey,
        ask: Ask,
    ) -> Result<Recipe, Stop> {
        let choices = Choices { flags: &self.flags, survey, ask };
        let mut blueprint = match old {
            Some(old) => choices.changed_cluster(&old.blueprint)?,
            None => choices.new_cluster(&self.name, namespace).await?,
        };
        blueprint.kube_vip.services |= self.extras.services.is_some();
        self.flags.bake.apply_to(&mut blueprint, old.map(|old| &old.blueprint))?;
        let cni = self.extras.cni.clone().or(old.map(|old| old.cni.clone())).unwrap_or_default();
        let stored_range = || values::service_range(old?.services.as_ref()?).ok();
        let services = self.extras.services.clone().or_else(stored_range);
        services.iter().try_for_each(|range| check_services(&blueprint, range))?;
        let new = Recipe { blueprint, cni, services: services.map(|range| range.text), earlier: Vec::new() };
        if let Some((old, store)) = old.zip(store) {
            old.check_change(&new)?;
            if let Some(wanted) = self.flags.kubernetes_version {
                changes::check_upgrade(&cluster::running_versions(store, &self.name).await?, wanted)?;
            }
        }
        Ok(new)
    }

    pub(super) async fn addons(&self, old: Option<&Recipe>, new: &Recipe) -> Result<Vec<Addon>, Stop> {
        // A manifest that is named again may be a newer one.
        let has_new_cni =
            old.is_none_or(|old| old.cni == Cni::None) || matches!(self.extras.cni, Some(Cni::Manifest(_)));
        Ok(self.extras.addons(&new.blueprint, has_new_cni.then_some(&new.cni)).await?)
    }

    async fn csi(
        &self,
        store: Option<&Store>,
        cluster: &Blueprint,
        access: &Access,
        ask: Ask,
    ) -> Result<Option<CsiPlan>, Stop> {
        let is_due = match store {
            Some(store) if self.extras.csi => {
                store.get(SECRET, &Addon::object_name(&self.name, "csi")).await?.is_none()
            }
            _ => self.extras.csi,
        };
        if !is_due {
            return Ok(None);
        }
        let storage = cluster
            .proxmox
            .storage
            .clone()
            .ok_or("--csi needs a storage for its volumes: give --storage".to_owned())?;
        let session = match access {
            Access::Password(session) => session.clone(),
            _ => self.login.log_in(ask).await?,
        };
        if !session.has_authority() {
            let mend = "give --host as a name or address that the host's certificate has";
            return Err(format!(
                "the CSI plugin cannot pin a fingerprint, and no known CA vouches for this host: {mend}"
            )
            .into());
        }
        let token = session.plan_csi(&self.name, &storage, cluster.proxmox.resource_pool.as_deref()).await?;
        Ok(Some(CsiPlan { session, token, storage }))
    }
}

/// Runs the doctor on what is planned, and prints what it objects to.
pub(super) async fn is_feasible(
    recipe: &Recipe,
    credentials: Option<&Credentials>,
    token: Option<&access::Plan>,
    is_running: bool,
) -> Result<bool, Stop> {
    // The doctor is not to miss the Secret, the resource pool and the storage that come with the token.
    let mut cluster = recipe.blueprint.clone();
    cluster.proxmox.credentials_secret = None;
    // Nor a template that is yet to be baked, which takes what machines from its image would.
    cluster.baked = None;
    cluster.proxmox.resource_pool.take_if(|_| token.is_some());
    let storage = token.and_then(|token| token.storage.as_ref());
    // The administrator may put seeds on any storage, and the token only on this one.
    cluster.proxmox.file_storage = storage.map(|it| it.name.into()).or(cluster.proxmox.file_storage);
    let new_storage = storage
        .filter(|it| !it.exists)
        .map(|it| doctor::NewStorage { name: it.name, is_shared: it.mount.is_some() });
    let foreseen = doctor::Foreseen { new_storage, is_running };
    let report = doctor::examine_plan(credentials, &cluster.objects(), &foreseen).await?;
    if !report.findings.is_empty() {
        say(format_args!("\n{report}"));
    }
    Ok(report.ok)
}
