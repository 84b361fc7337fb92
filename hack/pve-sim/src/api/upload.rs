//! Uploads. The host that takes one keeps it in a temporary file, and copies it by SSH if it is for another.

use bytes::Bytes;
use serde_json::Value;

use super::request::Request;
use super::storage::{checksum, compare_checksums, destination};
use crate::error::{ApiResult, fail};
use crate::model::{State, Volume, storage_of};
use crate::tasks::Worker;

/// The options with which Proxmox logs in to another host, each within `quote`.
pub(super) fn ssh_options(host: &str, quote: &str) -> String {
    let options = [
        "BatchMode=yes".into(),
        format!("HostKeyAlias={host}"),
        format!("UserKnownHostsFile=/etc/pve/nodes/{host}/ssh_known_hosts"),
        "GlobalKnownHostsFile=none".into(),
    ];
    options.map(|option| format!("-o {quote}{option}{quote}")).join(" ")
}

/// The id of the file to be made.
fn check(request: &Request, state: &State) -> ApiResult<String> {
    let (volid, host) = (destination(request, state, "upload")?, request.host());
    let (storage, address) = (storage_of(&volid), &state.resolve(host)?.address);
    if host == request.receiver {
        state.active_storage(host, storage)?;
    } else if state.ssh_refusal(&request.receiver, host).is_some() {
        let command = format!(
            "/usr/bin/ssh {} {address} -- /usr/sbin/pvesm status --storage {storage}",
            ssh_options(host, "'")
        );
        fail!(
            "can't activate storage '{storage}' on node '{host}': command '{command}' failed: exit code 255\n"
        );
    }
    Ok(volid)
}

pub(super) async fn upload(request: Request) -> ApiResult<Value> {
    let Some(bytes) = request.upload.clone() else { fail!("missing temporary file name") };
    let receiver = request.receiver.clone();
    let volid = request.sim.change(|state| {
        check(&request, state).inspect_err(|_| state.spooled.push((receiver.clone(), bytes.clone())))
    })?;
    Ok(request
        .fork_on(receiver, "imgcopy", String::new(), |request, worker| copy(request, worker, volid, bytes))
        .into())
}

async fn copy(request: Request, worker: Worker, volid: String, bytes: Bytes) -> ApiResult<()> {
    let (sim, host, content) = (&worker.sim, request.host(), request.text("content"));
    let spooled = format!("/var/tmp/pveupload-{:032x}", sim.state().tasks.all().len());
    worker.log(format!("starting file import from: {spooled}"));
    if let Some(expected) = request.get("checksum") {
        verify(&worker, &checksum(request.text("checksum-algorithm"), &bytes)?, expected)?;
    }
    let path = sim.state().path_of(&volid);
    let command = if host == request.receiver {
        format!("cp -- {spooled} {path}")
    } else {
        format!(
            "/usr/bin/scp {} -p -- {spooled} [{}]:{path}",
            ssh_options(host, ""),
            sim.state().host(host)?.address
        )
    };
    let (node, size) = (request.text("node"), bytes.len());
    worker.log(format!("target node: {node}\ntarget file: {path}\nfile size is: {size}\ncommand: {command}"));
    // The copy goes straight to the final name, so a worker that dies leaves half a file.
    let begun = sim.state().put_volume(host, &volid, Volume::file(content, bytes.slice(..size / 2)));
    let copied = worker.work(sim.timings().upload).await;
    sim.change(|state| {
        if !state.reaches(&request.receiver, host) {
            fail!("import failed: lost connection");
        }
        if let Err(error) =
            begun.and(copied).and_then(|()| state.put_volume(host, &volid, Volume::file(content, bytes)))
        {
            state.free_volume(host, &volid);
            return Err(error.prefixed("import failed: "));
        }
        Ok(())
    })?;
    worker.log("finished file import successfully");
    Ok(())
}

/// Compares two checksums, and logs the result.
pub(super) fn verify(worker: &Worker, got: &str, expected: &str) -> ApiResult<()> {
    let result = compare_checksums(got, expected, "");
    worker
        .log(format!("calculating checksum...{}", if result.is_ok() { "OK, checksum verified" } else { "" }));
    result
}
