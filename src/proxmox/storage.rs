//! Calls on storages.

use http::Method;
use serde::Deserialize;
use sha2::{Digest, Sha256};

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

    /// The file is whole only once the task has succeeded.
    pub async fn upload_iso(&self, host: &Host, volume: &Volid, iso: &[u8]) -> Result<Upid> {
        let checksum = hex::encode(Sha256::digest(iso));
        // No file holds its own hash, so that makes a safe boundary.
        let boundary = &checksum[..40];
        let part =
            |disposition: &str| format!("--{boundary}\r\nContent-Disposition: form-data; {disposition}\r\n");
        // Proxmox's parser is positional: these fields, in this order, and the file last.
        let fields = [("content", "iso"), ("checksum-algorithm", "sha256"), ("checksum", &checksum)];
        let head = fields
            .map(|(name, value)| format!("{}\r\n{value}\r\n", part(&format!(r#"name="{name}""#))))
            .concat()
            + &part(&format!(r#"name="filename"; filename="{}""#, volume.file_name()))
            + "Content-Type: application/octet-stream\r\n\r\n";
        let body = [head.as_bytes(), iso, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        let request =
            Request::post("/nodes/{node}/storage/{storage}/upload").host(host).arg(volume.storage());
        self.call(request.body(format!("multipart/form-data; boundary={boundary}"), body)).await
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
