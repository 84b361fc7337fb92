//! What a VM needs from other providers: its bootstrap data and its addresses.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use secrecy::ExposeSecret;

use super::owners::Owners;
use crate::{
    api::{
        CLAIMS_ANNOTATION, PveMachine, Reason, State, conditions::find, network::PoolAddress,
        units::show_duration,
    },
    bootstrap, capi,
    controllers::shared::{Context, Result, addresses, objects::annotation},
    seed,
    time::between,
    vm::{BootInputs, Desired, Record, spec::network::StaticAddress},
};

/// How long a bootstrap provider may take once nothing holds it up, if `timeouts.create` is no shorter.
const DATA_PATIENCE: Duration = Duration::from_secs(5 * 60);

/// The inputs that the record still needs, and what looks wrong in the data without being certain to fail.
pub async fn gather(
    context: &Context,
    machine: &PveMachine,
    owners: &Owners,
    desired: &Desired,
    record: &Record,
) -> Result<(BootInputs, Vec<String>)> {
    let mut inputs = BootInputs { data: Err(Reason::WaitingForBootstrapData.into()), leases: Ok(Vec::new()) };
    let mut warnings = Vec::new();
    if !record.boot().is_some_and(|boot| boot.verdict().is_final()) {
        inputs.data =
            match owners.spec().bootstrap.data_secret_name.as_deref().filter(|name| !name.is_empty()) {
                Some(name) => data_in(name, context.api::<Secret>(machine).get_opt(name).await?),
                None => Err(why_no_data(owners, DATA_PATIENCE.min(desired.create_timeout), context.now())),
            };
    }
    let has_seed = record.vm.as_ref().is_some_and(|vm| vm.seeds.current.is_some() || vm.boot.is_some());
    if let (Ok(data), false) = (&inputs.data, has_seed) {
        match bootstrap::check(data.expose_secret(), seed::META_DATA_KEYS) {
            Ok(found) => warnings = found,
            Err(invalid) => inputs.data = Err(State::new(Reason::BootstrapDataInvalid, invalid.to_string())),
        }
    }
    inputs.leases = match &record.vm {
        None => static_addresses(context, machine, owners).await?,
        Some(attempt) => {
            for (name, ..) in claims(machine) {
                addresses::adopt(context, machine, &name).await?;
            }
            // The recorded addresses are passed on, in case this pass discards the VM and begins a new attempt.
            Ok(attempt.leases.clone())
        }
    };
    Ok((inputs, warnings))
}

fn data_in(name: &str, secret: Option<Secret>) -> Result<secrecy::SecretSlice<u8>, State> {
    let invalid =
        |problem: &str| Err(State::new(Reason::BootstrapDataInvalid, format!("the Secret {name} {problem}")));
    match secret.map(|secret| secret.data.unwrap_or_default().remove("value")) {
        None => invalid("does not exist, although the Machine names it in bootstrap.dataSecretName"),
        Some(None) => invalid("has no key `value`, which is where the bootstrap data belongs"),
        Some(Some(value)) if value.0.len() > seed::MAX_BOOTSTRAP_DATA => invalid("holds more than 1 MiB"),
        Some(Some(value)) => Ok(value.0.into()),
    }
}

/// Tells a bootstrap provider that has failed from one that is waiting its turn.
fn why_no_data(owners: &Owners, patience: Duration, now: Timestamp) -> State {
    let config = owners.spec().bootstrap.config_ref.as_ref();
    let config =
        config.map_or("the bootstrap config".into(), |config| format!("{} {}", config.kind, config.name));
    let failed = |detail: String| State::new(Reason::BootstrapProviderFailed, detail);
    if let Some(message) = owners.machine.failure_message().filter(|message| message.contains("bootstrap")) {
        return failed(message.to_owned());
    }
    let ready =
        find(owners.machine.conditions(), "BootstrapConfigReady").filter(|ready| ready.status != "True");
    let said = ready.map(|ready| if ready.message.is_empty() { &ready.reason } else { &ready.message });
    let said = said.map(|said| format!(": {}", said.trim_start_matches("* "))).unwrap_or_default();
    // The contract has no way to say "error", so this goes by the words that providers use.
    let words =
        ready.map(|ready| format!("{} {}", ready.reason, ready.message.replace(&config, "")).to_lowercase());
    if words.is_some_and(|words| ["error", "failed", "invalid"].iter().any(|word| words.contains(word))) {
        return failed(format!("{config} reports{said}"));
    }
    let turn = if owners.is_control_plane() { "InfrastructureReady" } else { "ControlPlaneInitialized" };
    let turn = find(owners.cluster.conditions(), turn).filter(|turn| turn.status == "True");
    let created = owners.machine.metadata.creation_timestamp.as_ref().map(|time| time.0);
    match turn.map(|turn| created.unwrap_or(now).max(turn.last_transition_time.0)) {
        Some(since) if between(since, now) >= patience => failed(format!(
            "{config} has made no data in {}; check that its provider is installed and running{said}",
            show_duration(patience)
        )),
        _ => State::new(Reason::WaitingForBootstrapData, format!("from {config}{said}")),
    }
}

/// The machine's IPAM claims: each one's name, interface and pool.
pub fn claims(machine: &PveMachine) -> Vec<(String, usize, PoolAddress)> {
    let interfaces = machine.spec.settings.interfaces.iter().enumerate();
    let pools = interfaces.flat_map(|(nic, interface)| {
        interface.addresses_from_pools.iter().enumerate().map(move |(n, pool)| (nic, n, pool))
    });
    // A claim cannot be renamed, so an adopted machine's keep the names that they have. Anyone may write the
    // annotation, so only names that start as this machine's are believed.
    let prefix = format!("{}-net", machine.name_any());
    let mut adopted = annotation(machine, CLAIMS_ANNOTATION).unwrap_or_default().split(',');
    let claim = |(nic, n, pool): (usize, usize, &PoolAddress)| {
        let old =
            adopted.next().filter(|name| name.starts_with(&prefix) && !name.contains(['/', '?', '#', '%']));
        (
            old.map_or_else(|| capi::derived_name(machine, &format!("net{nic}-{n}")), str::to_owned),
            nic,
            pool.clone(),
        )
    };
    pools.map(claim).collect()
}

async fn static_addresses(
    context: &Context,
    machine: &PveMachine,
    owners: &Owners,
) -> Result<Result<Vec<StaticAddress>, State>> {
    let endpoint = owners.cluster.spec.control_plane_endpoint.host().and_then(|host| host.parse().ok());
    let mut all = Vec::new();
    for (name, interface, PoolAddress { pool, default_route, metric }) in claims(machine) {
        let address = addresses::claim(context, machine, &name, &pool).await?.and_then(|found| {
            if Some(found.address.addr()) == endpoint {
                return Err(State::invalid(format!(
                    "the pool {} gave this machine {}, which is the control-plane endpoint: exclude it from the pool \
                     and delete the Machine, or take the endpoint from the pool with controlPlaneEndpointFromPool",
                    pool.name,
                    found.address.addr()
                )));
            }
            Ok(StaticAddress { interface, address: found.address, gateway: found.gateway, default_route, metric })
        });
        all.push(address);
    }
    Ok(all.into_iter().collect())
}
