//! Calls on storages.

use http::Method;
use serde::Deserialize;

use super::{Client, Host, Inventory, Request, Result, Upid, Volid};

/// An image for a host to fetch.
#[derive(Clone, Debug, PartialEq)]
pub struct Download {
    pub url: String,
    pub checksum: Option<Checksum>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Checksum {
    pub algorithm: &'static str,
    pub hex: String,
}

/// A storage as it is configured.
#[derive(Deserialize)]
struct Definition {
    storage: String,
    #[serde(rename = "type")]
    kind: String,
    path: Option<String>,
}

/// CephFS comes first, since it outlives any one server, and then what is not for backups. The script of `capve setup`
/// chooses alike.
fn best_mount(definitions: Vec<Definition>, inventory: &Inventory) -> Option<String> {
    let is_everywhere = |name: &str| {
        inventory.hosts.keys().all(|host| {
            inventory.storage(host, name).is_some_and(|row| row.available || !inventory.is_online(host))
        })
    };
    let takes_backups =
        |name: &str| inventory.storages.iter().any(|row| row.name == name && row.takes("backup"));
    let mounted = definitions.into_iter().filter(|it| matches!(&*it.kind, "cephfs" | "nfs" | "cifs"));
    let usable = mounted.filter(|it| it.path.is_some() && is_everywhere(&it.storage));
    usable.min_by_key(|it| (it.kind != "cephfs", takes_backups(&it.storage), it.storage.clone()))?.path
}

impl Client {
    /// The mount point of the best network file system that every host has, if there is one.
    pub(crate) async fn shared_mount(&self, inventory: &Inventory) -> Result<Option<String>> {
        Ok(best_mount(self.call(Request::get("/storage")).await?, inventory))
    }

    /// The volumes of one content type, such as `iso` or `import`.
    pub async fn volumes(&self, host: &Host, storage: &str, content: &str) -> Result<Vec<Volid>> {
        #[derive(Deserialize)]
        struct Volume {
            volid: Volid,
        }
        let request = Request::get("/nodes/{node}/storage/{storage}/content").host(host).arg(storage);
        let volumes: Vec<Volume> = self.call(request.param("content", content)).await?;
        Ok(volumes.into_iter().map(|volume| volume.volid).collect())
    }

    pub async fn download(&self, host: &Host, volume: &Volid, download: &Download) -> Result<Upid> {
        let checksum = download.checksum.as_ref();
        let request = Request::post("/nodes/{node}/storage/{storage}/download-url")
            .host(host)
            .arg(volume.storage())
            .param("content", "import")
            .param("filename", volume.file_name())
            .param("url", &download.url)
            .param_if("checksum-algorithm", checksum.map(|checksum| checksum.algorithm))
            .param_if("checksum", checksum.map(|checksum| &checksum.hex));
        self.call(request).await
    }

    /// A missing file is no error. Proxmox does not check that no VM uses the volume.
    pub async fn delete_volume(&self, host: &Host, volume: &Volid) -> Result<Option<Upid>> {
        let request = Request::new(Method::DELETE, "/nodes/{node}/storage/{storage}/content/{volume}");
        self.call(request.host(host).arg(volume.storage()).arg(volume).param("delay", 2)).await
    }
}
