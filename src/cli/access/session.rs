//! An administrator's login, and the tokens that are made with it.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use secrecy::{ExposeSecret, SecretString};

use super::{
    Plan, Wanted,
    certificate::{self, Pin},
    csi,
    plan::NewStorage,
};
use crate::{
    cli::ask::{Stop, say},
    proxmox::{Client, Credentials, ErrorKind, Fingerprint, Version, VmRow},
};

const OLDEST_MAJOR: u32 = 8;

/// Hosts report their storages every 10 s.
const STORAGE_POLL: Duration = Duration::from_millis(500);
const STORAGE_POLLS: usize = 50;

/// It lasts two hours, as Proxmox's tickets do.
#[derive(Clone)]
pub(crate) struct Session {
    credentials: Credentials,
    client: Client,
    version: Version,
    pin: Pin,
}

/// A token, and all else that it takes to use it.
#[derive(Clone, Debug)]
pub(crate) struct Token {
    /// Such as `https://pve1:8006`, without `/api2/json`.
    pub url: String,
    /// `user@realm!name`.
    pub id: String,
    pub secret: SecretString,
    /// Proxmox's own CA as PEM in base64, if it signed the host's certificate for the URL's name.
    pub ca: Option<String>,
    /// The host's certificate, if neither that CA nor one of the system's vouches for it.
    pub fingerprint: Option<Fingerprint>,
}

impl Token {
    /// Each `PROXMOX_` variable and its value. Those that do not apply are empty, so that they replace old ones.
    pub fn variables(&self) -> [(&'static str, SecretString); 5] {
        [
            ("PROXMOX_URL", self.url.as_str().into()),
            ("PROXMOX_TOKEN", self.id.as_str().into()),
            ("PROXMOX_SECRET", self.secret.clone()),
            ("PROXMOX_CA", self.ca.clone().unwrap_or_default().into()),
            ("PROXMOX_FINGERPRINT", self.fingerprint.map(|it| it.to_string()).unwrap_or_default().into()),
        ]
    }

    /// The credentials as the manager will read them from those variables.
    pub fn credentials(&self) -> Result<Credentials, Stop> {
        let credentials = Credentials::parse(|key| match key {
            "url" => Some(self.url.clone()),
            "token" => Some(self.id.clone()),
            "secret" => Some(self.secret.expose_secret().to_owned()),
            "root_ca" => self.ca.clone(),
            "fingerprint" => self.fingerprint.map(|it| it.to_string()),
            _ => None,
        });
        credentials.map_err(|error| format!("the new token's {error}").into())
    }
}

impl Session {
    pub(super) async fn open(credentials: Credentials, shown: Fingerprint) -> Result<Self, Stop> {
        let client = Client::connect(credentials.clone())?;
        let version = client.version().await?;
        if version.major < OLDEST_MAJOR {
            return Err(
                format!("this is Proxmox VE {version}, and capve needs {OLDEST_MAJOR} or later").into()
            );
        }
        say(format_args!("Logged in to Proxmox VE {version} as {}.", credentials.token));
        let pin = certificate::pin(&client, &credentials.urls[0], shown).await?;
        Ok(Self { credentials, client, version, pin })
    }

    /// The administrator's login, in the form that the doctor takes. It must not be stored.
    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Whether a CA vouches for the host's certificate, and not only its fingerprint.
    pub fn has_authority(&self) -> bool {
        !matches!(self.pin, Pin::Certificate(_))
    }

    /// What [`Self::make_token`] would make for capve. It only reads.
    pub async fn plan(&self, wanted: &Wanted) -> Result<Plan, Stop> {
        // A Proxmox that cannot import images needs no rights and no content type for them.
        let no_images = wanted.no_images || self.version < Version::IMPORTS_SINCE;
        let mut plan = Wanted { no_images, ..wanted.clone() }.plan(self.version.major);
        if let Some(storage) = &mut plan.storage {
            let inventory = self.client.inventory().await?;
            storage.exists = inventory.storages.iter().any(|row| row.name == storage.name);
            storage.mount = self.client.shared_mount(&inventory).await?;
        }
        self.with_existing_tokens(plan).await
    }

    /// What [`Self::make_token`] would make for a cluster's Proxmox CSI plugin. It only reads.
    pub async fn plan_csi(&self, cluster: &str, storage: &str, pool: Option<&str>) -> Result<Plan, Stop> {
        self.with_existing_tokens(csi::plan(cluster, storage, pool)).await
    }

    /// The VMIDs of the VM templates called `name`.
    pub async fn templates_named(&self, name: &str) -> Result<Vec<u32>, Stop> {
        let vms = self.client.inventory().await?.vms;
        let is_named = |row: &&VmRow| row.name.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name));
        Ok(vms.values().filter(|row| row.is_template).filter(is_named).map(|row| row.at.vmid.0).collect())
    }

    async fn with_existing_tokens(&self, plan: Plan) -> Result<Plan, Stop> {
        Ok(Plan { existing_tokens: self.client.token_names(&plan.user).await?, ..plan })
    }

    /// Carries out a plan, and only ever adds. The token comes last, and all before it can be repeated, so a run that
    /// is cut short is mended by the next.
    pub async fn make_token(&self, plan: &Plan) -> Result<Token, Stop> {
        self.prepare(plan).await?;
        let (ca, fingerprint) = match self.pin.clone() {
            Pin::Authority(ca) => (Some(ca), None),
            Pin::Public => (None, None),
            Pin::Certificate(fingerprint) => (None, Some(fingerprint)),
        };
        let url = self.url();
        let secret = self.client.add_token(&plan.user, &plan.free_token_name()).await?;
        let token = Token { url, id: plan.token_id(), secret, ca, fingerprint };

        if let Err(error) = Client::connect(token.credentials()?)?.version().await {
            self.delete_token(&token.id).await?;
            let why = match error.kind {
                ErrorKind::Unauthorized => {
                    format!("see that the user {} is enabled and has not expired", plan.user)
                }
                _ => error.message,
            };
            return Err(format!("the new token did not work, and was deleted: {why}").into());
        }
        say(format_args!("Made the API token {}.", token.id));
        if fingerprint.is_some() {
            say(
                "No known CA signed the certificate for this host name, so its fingerprint is pinned instead.\n\
                 Update PROXMOX_FINGERPRINT when the certificate is renewed.",
            );
        }
        Ok(token)
    }

    /// Deletes the token `user@realm!name`, if it exists.
    pub async fn delete_token(&self, id: &str) -> Result<(), Stop> {
        let (user, name) = id.rsplit_once('!').ok_or_else(|| "a token's ID is user@realm!name".to_owned())?;
        Ok(self.client.delete_token(user, name).await?)
    }

    /// Deletes a user and its rights, unless it has a token. A cluster of the same name elsewhere may use that.
    pub async fn delete_user_if_unused(&self, user: &str) -> Result<(), Stop> {
        if self.client.token_names(user).await?.is_empty() {
            self.client.delete_user(user).await?;
        }
        Ok(())
    }

    async fn prepare(&self, plan: &Plan) -> Result<(), Stop> {
        let client = &self.client;
        client.add_user(&plan.user, plan.comment).await?;
        if let Some(pool) = &plan.pool {
            // A nested pool needs those above it.
            for end in pool.match_indices('/').map(|(end, _)| end).chain([pool.len()]) {
                client.add_pool(&pool[..end]).await?;
            }
        }
        for role in &plan.roles {
            client.add_role(role.name, role.privileges).await?;
        }
        for (path, roles) in plan.roles_by_path(&client.acl().await?) {
            client.grant(&plan.user, path, &roles, Plan::propagates(path)).await?;
        }
        if let Some(storage) = plan.storage.as_ref().filter(|storage| !storage.exists)
            && self.add_storage(storage).await?
        {
            self.await_storage(storage.name).await;
        }
        Ok(())
    }

    /// Says whether the storage is new. A share may be read-only, which shows only when the directory is made.
    async fn add_storage(&self, storage: &NewStorage) -> Result<bool, Stop> {
        let add = async |it: &NewStorage| {
            self.client.add_directory(it.name, &it.path(), it.content, it.mount.as_deref()).await
        };
        let is_unwritable =
            |message: &str| ["mkdir ", "unable to activate"].iter().any(|it| message.contains(it));
        match add(storage).await {
            Err(error) if storage.mount.is_some() && is_unwritable(&error.message) => {
                let local = NewStorage { mount: None, ..storage.clone() };
                say(format_args!(
                    "{} cannot be used ({}), so the storage {} is in {} on each host.",
                    storage.path(),
                    error.message,
                    local.name,
                    local.path()
                ));
                Ok(add(&local).await?)
            }
            added => Ok(added?),
        }
    }

    /// Waits until the inventory shows a new storage as usable, so that the doctor can run straight afterwards.
    async fn await_storage(&self, name: &str) {
        say(format_args!("Waiting for the hosts to report the storage {name}."));
        let look = || async {
            let inventory = self.client.inventory().await.map_err(drop)?;
            let mut hosts = inventory.hosts.keys().filter(|host| inventory.is_online(host));
            hosts
                .all(|host| inventory.storage(host, name).is_some_and(|it| it.available))
                .then_some(())
                .ok_or(())
        };
        let patience = ConstantBuilder::new().with_delay(STORAGE_POLL).with_max_times(STORAGE_POLLS);
        if look.retry(patience).await.is_err() {
            say(format_args!("Not every host reports the storage {name} yet; `capve doctor` checks it."));
        }
    }

    /// The URL as people write it. The port is spelt out, since without one it would be read as 8006.
    fn url(&self) -> String {
        let url = &self.credentials.urls[0];
        let (host, port) = (url.host_str().unwrap_or_default(), url.port().unwrap_or(443));
        format!("https://{host}:{port}{}", url.path().trim_end_matches("/api2/json"))
    }
}

#[cfg(test)]
mod tests {
    use pve_sim::{ROOT_PASSWORD, Server, Sim, World};

    use super::*;
    use crate::{
        cli::ask::Ask,
        doctor,
        proxmox::{Login, api_url, install_crypto},
    };

    async fn logged_in(version: pve_sim::Version) -> (Sim, Server, Session) {
        install_crypto();
        let sim = Sim::new(World::homelab(version)).unwrap();
        let server = sim.serve().await.unwrap();
        let (url, vouched) = (api_url(&server.url()).unwrap(), server.fingerprint().parse().ok());
        let (gate, shown) = certificate::trust(&url, vouched, Ask::new(true)).await.unwrap();
        let Ok(Login::Accepted(credentials)) = gate.log_in("root@pam", &ROOT_PASSWORD.into()).await else {
            panic!("the password is refused");
        };
        (sim, server, Session::open(credentials, shown).await.unwrap())
    }

    #[tokio::test]
    async fn the_administrator_can_look_and_plan_before_anything_is_changed() {
        let (sim, _server, session) = logged_in(pve_sim::Version::V9).await;
        assert_eq!(session.client.inventory().await.unwrap().hosts.len(), 3);
        let report = doctor::examine(Ok(session.credentials().clone()), &[]).await;
        assert!(report.ok, "{report}");
        assert_eq!(session.plan(&Wanted::default()).await.unwrap().token_id(), "capve@pve!capi");
        let name = sim.vm(9000).unwrap().get("name").unwrap().to_uppercase();
        assert_eq!(session.templates_named(&name).await.unwrap(), [9000]);
        assert_eq!(sim.write_count(), 1, "only the login is a write");
    }

    #[tokio::test]
    async fn the_csi_token_is_held_to_its_storage_and_pool_and_can_be_deleted() {
        for version in [pve_sim::Version::V8, pve_sim::Version::V9] {
            let (_sim, _server, session) = logged_in(version).await;
            let plan = session.plan_csi("1st", "shared", Some("k8s")).await.unwrap();
            let token = session.make_token(&plan).await.unwrap();
            session.make_token(&session.plan_csi("wider", "local", None).await.unwrap()).await.unwrap();
            let client = Client::connect(token.credentials().unwrap()).unwrap();
            for (path, privilege, is_granted) in [
                ("/storage/shared", "Datastore.Allocate", true),
                ("/storage/local", "Datastore.Allocate", false),
                ("/pool/k8s", "VM.Config.Disk", true),
                ("/vms/9000", "VM.Config.Disk", false),
                ("/nodes/pve1", "Sys.Audit", true),
            ] {
                let held = client.permissions(Some(path)).await.unwrap();
                assert_eq!(held.grants(path, privilege), is_granted, "{privilege} on {path}");
            }

            let has_rights =
                async || session.client.acl().await.unwrap().iter().any(|it| it.holder == plan.user);
            session.delete_user_if_unused(&plan.user).await.unwrap();
            assert!(has_rights().await);
            for _ in 0..2 {
                session.delete_token("capve-csi-1st@pve!csi").await.unwrap();
                session.delete_user_if_unused(&plan.user).await.unwrap();
            }
            assert!(!has_rights().await);
            assert_eq!(client.version().await.unwrap_err().kind, ErrorKind::Unauthorized);
        }
    }
}
