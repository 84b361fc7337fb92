//! Downloads. Nothing is fetched: the file has a size and a checksum, and no bytes.

use serde_json::Value;

use super::request::Request;
use super::storage::{checksum, compare_checksums, destination};
use super::upload::verify;
use crate::WebImage;
use crate::error::{ApiError, ApiResult, Layer, fail};
use crate::model::{State, Volume};
use crate::tasks::Worker;

const STOCK_IMAGE: WebImage = WebImage { file_bytes: 3584 << 20, disk_bytes: 3584 << 20 };

pub(super) fn may_download(request: &Request, state: &State) -> ApiResult<()> {
    let caller = state.caller(&request.token);
    caller.need(&format!("/storage/{}", request.text("storage")), &["Datastore.AllocateTemplate"])?;
    if caller.has(&format!("/nodes/{}", request.host()), &["Sys.AccessNetwork"])
        || caller.has("/", &["Sys.Audit"]) && caller.has("/", &["Sys.Modify"])
    {
        return Ok(());
    }
    Err(ApiError::new(Layer::Handler, 403, "Permission check failed"))
}

pub(super) async fn download(request: Request) -> ApiResult<Value> {
    let volid = destination(&request, &request.sim.state(), "download")?;
    if request.get("compression").is_some() && request.text("content") != "iso" {
        fail!("decompression not supported for {}", request.text("content"));
    }
    let (host, name) = (request.host().to_owned(), volid.rsplit('/').next().unwrap_or_default().to_owned());
    Ok(request.fork_on(host, "download", name, |request, worker| run(request, worker, volid)).into())
}

async fn run(request: Request, worker: Worker, volid: String) -> ApiResult<()> {
    let (sim, host, url, expected) =
        (&worker.sim, request.host(), request.text("url"), request.get("checksum"));
    let path = sim.state().path_of(&volid);
    worker.log(format!("downloading {url} to {path}"));
    let existing = sim.state().volume(host, &volid).ok().cloned();
    if let Some(file) = existing {
        let Some(expected) = expected else { fail!("refusing to override existing file '{path}'") };
        let got = match file.bytes {
            Some(bytes) => checksum(request.text("checksum-algorithm"), &bytes)?,
            None => file.checksum.unwrap_or_else(|| expected.into()),
        };
        let result = compare_checksums(&got, expected, ", aborting");
        let verdict = if result.is_ok() { "OK, got correct file already, no need to download" } else { "" };
        worker.log(format!("calculating checksum of existing file...{verdict}"));
        return result;
    }
    let image = wget(&worker, url, &path).await?;
    let checksum = sim.state().downloads.get(url).cloned().or(expected.map(Into::into));
    if let (Some(got), Some(expected)) = (&checksum, expected) {
        verify(&worker, got, expected)?;
    }
    let blank = Volume::blank(request.text("content"), image.file_bytes);
    sim.state().put_volume(host, &volid, Volume { checksum, disk_size: Some(image.disk_bytes), ..blank })?;
    worker.log(format!("download of '{url}' to '{path}' finished"));
    Ok(())
}

/// The host and port in a URL.
fn server(url: &str) -> &str {
    url.split('/').nth(2).and_then(|authority| authority.rsplit('@').next()).unwrap_or_default()
}

async fn wget(worker: &Worker, url: &str, path: &str) -> ApiResult<WebImage> {
    let (sim, connecting) = (&worker.sim, format!("Connecting to {}...", server(url)));
    let (web, now) = sim.change(|state| (state.web.clone(), state.local_time()));
    worker.log(format!("--{now}--  {url}"));
    if !web.is_empty() && web.keys().all(|known| server(known) != server(url)) {
        fail!("download failed: {connecting} failed: Connection refused.");
    }
    worker.log(format!("{connecting} connected."));
    let Some(image) = web.get(url).copied().or(web.is_empty().then_some(STOCK_IMAGE)) else {
        worker.log(format!(
            "HTTP request sent, awaiting response... 404 File not found\n{now} ERROR 404: File not found."
        ));
        fail!("download failed: exit code 8");
    };
    let (bytes, temporary) =
        (image.file_bytes, format!("{path}.tmp_dwnl.{}", 1000 + sim.state().tasks.all().len()));
    worker.log("HTTP request sent, awaiting response... 200 OK");
    worker.log(format!(
        "Length: {bytes} ({}K) [application/octet-stream]\nSaving to: '{temporary}'",
        bytes >> 10
    ));
    worker.work(sim.timings().download).await?;
    let now = sim.state().local_time();
    worker.log(format!(
        "     0K {:>39}  100M=1s\n{now} (100 MB/s) - '{temporary}' saved [{bytes}/{bytes}]",
        "100%"
    ));
    Ok(image)
}
