//! Making one of the planner's calls to Proxmox.

use secrecy::ExposeSecret;

use crate::{
    api::{Reason, State},
    proxmox::{Client, Result, Upid},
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

/// Makes the call, and gives the task that it started. `None` if Proxmox did the work at once.
pub(super) async fn act(client: &Client, call: &Call, iso: &[u8]) -> Result<Option<Upid>> {
    match call {
        Call::Download { host, volume, download } => client.download(host, volume, download).await.map(Some),
        Call::Clone { source, new, options } => client.clone_vm(source, new, options).await.map(Some),
        Call::Create(vm, params) => client.create_vm(vm, params).await.map(Some),
        Call::MoveDisk(vm, params) => client.move_disk(vm, params).await.map(Some),
        Call::Configure(vm, params) => client.configure(vm, params).await,
        Call::Resize { vm, disk, bytes, digest } => client.resize(vm, disk, *bytes, digest.as_deref()).await,
        Call::Upload(seed, _) => client.upload_iso(&seed.host, &seed.volume, iso).await.map(Some),
        Call::DeleteVolume(host, volume) => client.delete_volume(host, volume).await,
        Call::Power(vm, power) => client.power(vm, *power).await.map(Some),
        Call::Destroy { vm, strays } => client.destroy(vm, *strays).await.map(Some),
    }
}
