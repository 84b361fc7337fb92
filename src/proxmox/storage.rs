//! Calls on storages.

use http::Method;
use serde::Deserialize;

use super::{Client, Host, Request, Result, Upid, Volid};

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

impl Client {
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
