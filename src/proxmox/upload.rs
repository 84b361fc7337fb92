//! Uploading a seed. The host that takes an upload spools it to a world-readable temporary file, which stays there if
//! the upload is then refused. If the file is for another host, root copies it there by SSH, even to a shared storage.

use std::time::Duration;

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{
    Client, Error, ErrorKind, Host, Inventory, Request, Result, Upid, Volid, memo::Memo, privileges::Denial,
    scalar,
};

const PRIVILEGE: &str = "Datastore.AllocateTemplate";
/// How long it is remembered which host is behind a URL.
const HOST_TTL: Duration = Duration::from_secs(10 * 60);
/// How soon a URL whose host could not be learnt is asked again.
const UNKNOWN_HOST_TTL: Duration = Duration::from_secs(60);
/// How long one check of a storage serves the uploads that follow it.
const CHECK_TTL: Duration = Duration::from_secs(5);

/// The way that a file takes to its storage.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UploadRoute {
    /// The host in the request's path.
    host: Host,
    /// The one URL to send it to. `None` if any will do.
    url: Option<usize>,
    pub needs_ssh: bool,
}

#[derive(Default)]
pub(super) struct Uploads {
    hosts: Memo<usize, Option<Host>>,
    rights: Memo<String, Result<()>>,
    storages: Memo<(Host, String), Result<()>>,
}

impl Client {
    /// The best way to put a file on `storage` for `host`: to that host's own URL, else to any host that shares the
    /// storage, else by SSH.
    pub(crate) async fn upload_route(
        &self,
        inventory: &Inventory,
        host: &Host,
        storage: &str,
    ) -> UploadRoute {
        let route = |host: &Host, url, needs_ssh| UploadRoute { host: host.clone(), url, needs_ssh };
        if inventory.hosts.len() == 1 {
            return route(host, None, false);
        }
        let shares =
            |other: &Host| inventory.storage(other, storage).is_some_and(|row| row.shared && row.available);
        let mut sharer = None;
        for url in self.shared.urls.in_order() {
            match self.host_behind(url, inventory).await {
                Some(behind) if behind == *host => return route(host, Some(url), false),
                Some(behind) if shares(&behind) && inventory.is_online(&behind) => {
                    sharer = sharer.or(Some(url))
                }
                _ => {}
            }
        }
        if inventory.hosts.keys().filter(|host| inventory.is_online(host)).all(shares) {
            return route(&Host::answering(), None, false);
        }
        sharer.map_or_else(|| route(host, None, true), |url| route(&Host::answering(), Some(url), false))
    }

    /// Whether `host` itself answers at one of the URLs. One that its cluster has lost is then only cut off.
    pub(crate) async fn answers_by_itself(&self, host: &Host, inventory: &Inventory) -> bool {
        for url in self.shared.urls.in_order() {
            if self.standing(url).await.is_ok()
                && self.host_behind(url, inventory).await.as_ref() == Some(host)
            {
                return true;
            }
        }
        false
    }

    /// The host that last answered at `url`. If another takes the upload, it copies the file on by SSH.
    async fn host_behind(&self, url: usize, inventory: &Inventory) -> Option<Host> {
        #[derive(Deserialize)]
        struct Task {
            upid: Upid,
        }
        let read = async {
            if let Some(host) = self.standing(url).await.ok()?.host {
                return Some(host);
            }
            // A token that may not read the cluster's status still sees the host's name in its tasks.
            let request = Request::get("/nodes/{node}/tasks").host(&Host::answering()).param("limit", 1);
            let tasks = self.call_at::<Vec<Task>>(url, &request).await.unwrap_or_default();
            tasks.first().map(|task| task.upid.host()).or_else(|| {
                let label = self.url(url).domain()?.split('.').next()?;
                inventory.hosts.keys().find(|host| host.as_str().eq_ignore_ascii_case(label)).cloned()
            })
        };
        let max_age = |host: &Option<Host>| if host.is_some() { HOST_TTL } else { UNKNOWN_HOST_TTL };
        self.shared.uploads.hosts.get(url, max_age, read).await
    }

    /// Fails where Proxmox would refuse the upload, so that no secret is sent in vain.
    pub(crate) async fn check_upload(&self, route: &UploadRoute, storage: &str) -> Result<()> {
        let (uploads, key) = (&self.shared.uploads, (route.host.clone(), storage.to_owned()));
        let max_age = |checked: &Result<()>| if checked.is_ok() { CHECK_TTL } else { Duration::ZERO };
        uploads.rights.get(storage.to_owned(), max_age, self.check_right(storage)).await?;
        let checked = uploads.storages.get(key, max_age, self.check_storage(route, storage)).await;
        self.distrust_if_unreachable(route, checked)
    }

    async fn check_right(&self, storage: &str) -> Result<()> {
        let path = format!("/storage/{storage}");
        if self.permissions(Some(&path)).await?.grants(&path, PRIVILEGE) {
            return Ok(());
        }
        let (token, major) = (self.token().into(), self.major());
        let denial = Denial { token, major, path, privilege: PRIVILEGE.into(), role: None };
        Err(Error::new(ErrorKind::Forbidden, denial.to_string()))
    }

    /// The inventory lists a storage that has failed as available for five more minutes.
    async fn check_storage(&self, route: &UploadRoute, storage: &str) -> Result<()> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Row {
            #[serde(deserialize_with = "scalar::flag")]
            active: bool,
        }
        let request = Request::get("/nodes/{node}/storage").host(&route.host).only_to(route.url);
        let rows: Vec<Row> = self.call(request.param("storage", storage).param("content", "iso")).await?;
        if rows.iter().any(|row| row.active) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Other, format!("storage '{storage}' is not online, or takes no ISOs")))
    }

    /// Uploads to `host` by way of any URL. The file is whole only once the task has succeeded.
    pub async fn upload_iso(&self, host: &Host, volume: &Volid, iso: &[u8]) -> Result<Upid> {
        self.upload_by(&UploadRoute { host: host.clone(), url: None, needs_ssh: true }, volume, iso).await
    }

    pub(crate) async fn upload_by(&self, route: &UploadRoute, volume: &Volid, iso: &[u8]) -> Result<Upid> {
        let (content_type, body) = multipart(volume, iso);
        let request = Request::post("/nodes/{node}/storage/{storage}/upload").host(&route.host);
        let request = request.arg(volume.storage()).only_to(route.url).body(content_type, body);
        match self.call(request).await {
            Err(error) if error.message.contains("/usr/bin/ssh") => {
                let mend = format!(
                    "root's SSH to {0} fails. List {0}'s own URL in the credentials, use a shared seedStorage, or run \
                     `pvecm updatecerts` on the hosts ({error})",
                    route.host
                );
                Err(Error::new(error.kind, mend))
            }
            result => self.distrust_if_unreachable(route, result),
        }
    }

    /// Has the next upload take another way, if this one's URL no longer answers.
    fn distrust_if_unreachable<T>(&self, route: &UploadRoute, result: Result<T>) -> Result<T> {
        if let (Some(url), Err(Error { kind: ErrorKind::Unreachable | ErrorKind::Untrusted, .. })) =
            (route.url, &result)
        {
            self.shared.uploads.hosts.forget(&url);
        }
        result
    }
}

/// The content type and the body of an upload.
fn multipart(volume: &Volid, iso: &[u8]) -> (String, Vec<u8>) {
    let checksum = hex::encode(Sha256::digest(iso));
    // No file holds its own hash, so that makes a safe boundary.
    let boundary = &checksum[..40];
    let part =
        |disposition: &str| format!("--{boundary}\r\nContent-Disposition: form-data; {disposition}\r\n");
    // Proxmox's parser is positional: these fields, in this order, and the file last.
    let fields = [("content", volume.content()), ("checksum-algorithm", "sha256"), ("checksum", &checksum)];
    let head =
        fields.map(|(name, value)| format!("{}\r\n{value}\r\n", part(&format!(r#"name="{name}""#)))).concat()
            + &part(&format!(r#"name="filename"; filename="{}""#, volume.file_name()))
            + "Content-Type: application/octet-stream\r\n\r\n";
    let body = [head.as_bytes(), iso, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
    (format!("multipart/form-data; boundary={boundary}"), body)
}
