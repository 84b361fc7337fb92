//! Making one of the planner's calls to Proxmox.

use secrecy::ExposeSecret;

use crate::{
    api::{Reason, State},
    datacenter::Datacenter,
    proxmox::{Host, Result, Upid, UploadRoute},
    seed,
    vm::{Goal, plan::Call, record::Seeds},
};

/// The ISO that `call` uploads; empty for any other call. It is built before the call is recorded.
pub(super) fn iso_for(call: &Call, goal: Goal<'_>, seeds: &mut Seeds) -> Result<Vec<u8>, State> {
    let (Call::Upload(volume, seed), Goal::Exist(_, inputs)) = (call, goal) else { return Ok(Vec::new()) };
    let data = inputs.data.as_ref().map(ExposeSecret::expose_secret);
    if let Ok(data) = data {
        seeds.ignition = seed::is_ignition(data);
    }
    let iso = if volume.has_secrets() {
        seed.iso(data.map_err(State::clone)?)
    } else {
        seed.iso_without_secrets(seeds.ignition)
    };
    iso.map_err(|error| {
        let reason = if error.blames_bootstrap_data() {
            Reason::BootstrapDataInvalid
        } else {
            Reason::InvalidConfiguration
        };
        State::new(reason, error.to_string())
    })
}

pub(super) async fn upload_route(datacenter: &Datacenter, host: &Host, storage: &str) -> Result<UploadRoute> {
    Ok(datacenter.client.upload_route(&datacenter.inventory().await?.inventory, host, storage).await)
}

/// Fails where Proxmox would take the call and do harm. It changes nothing.
pub(super) async fn check(datacenter: &Datacenter, call: &Call) -> Result<()> {
    let client = &datacenter.client;
    // Quorum is checked before the request's time is recorded: the check can be slow, and lost requests are timed from it.
    client.require_quorum().await?;
    match call {
        // The template's host does the work, and hands the VM to a dead host as readily as to a live one.
        Call::Clone { source, new, .. } if source.host != new.host => client.check_alive(&new.host).await,
        Call::Migrate(_, target) => client.check_alive(target).await,
        Call::Upload(seed, _) => {
            let route = upload_route(datacenter, &seed.host, seed.volume.storage()).await?;
            if seed.has_secrets() { client.check_upload(&route, seed.volume.storage()).await } else { Ok(()) }
        }
        _ => Ok(()),
    }
}

/// Makes the call, and gives the task that it started. `None` if Proxmox did the work at once.
pub(super) async fn act(datacenter: &Datacenter, call: &Call, iso: &[u8]) -> Result<Option<Upid>> {
    let client = &datacenter.client;
    match call {
        Call::Download { host, volume, download } => client.download(host, volume, download).await.map(Some),
        Call::Clone { source, new, options } => client.clone_vm(source, new, options).await.map(Some),
        Call::Create(vm, params) => client.create_vm(vm, params).await.map(Some),
        Call::MoveDisk(vm, params) => client.move_disk(vm, params).await.map(Some),
        Call::Configure(vm, params) | Call::AttachSeed(vm, params) => client.configure(vm, params).await,
        Call::Resize { vm, disk, bytes, digest } => client.resize(vm, disk, *bytes, digest.as_deref()).await,
        Call::Upload(seed, _) => {
            let route = upload_route(datacenter, &seed.host, seed.volume.storage()).await?;
            client.upload_by(&route, &seed.volume, iso).await.map(Some)
        }
        Call::DeleteVolume(host, volume) => client.delete_volume(host, volume).await,
        Call::Power(vm, power) => client.power(vm, *power).await.map(Some),
        Call::Migrate(vm, target) => client.migrate(vm, target).await.map(Some),
        Call::Firewall(vm, changes) => {
            for change in changes {
                client.change_firewall(vm, change).await?;
            }
            Ok(None)
        }
        Call::Ha(change) => client.change_ha(change).await.map(|()| None),
        Call::Destroy { vm, strays } => client.destroy(vm, *strays).await.map(Some),
    }
}
