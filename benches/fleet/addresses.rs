//! What an address from an IPAM pool adds to a machine's time, when nothing else takes any.

use std::sync::Arc;

use anyhow::Result;
use capve_lab::{Plane, figures::Figure};
use pve_sim::{Script, Version, World};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    load::Load,
    measure::{Stopwatch, percentile},
    provider,
    scale::cleaned_up,
};

const MACHINES_OF_EACH: usize = 15;
const POOL: &str = "bench";

/// Machines are made one at a time, with DHCP and with the pool in turn, so that both meet the same noise.
pub async fn run(plane: &Arc<Plane>) -> Result<Vec<Figure>> {
    let load = Load::start(plane, "addresses", World::homelab(Version::V9)).await?;
    load.guests(|_| Script::default());
    let spec = json!({ "addresses": ["192.0.2.20-192.0.2.250"], "prefix": 24, "gateway": "192.0.2.1" });
    let _ipam = load.lab.serve_addresses(vec![json!({ "metadata": { "name": POOL }, "spec": spec })]);
    let stopwatch = Stopwatch::until_ready(&load.lab);
    let mut kinds = [
        ("dhcp", provider::machine_spec(), Vec::new()),
        ("pool", provider::machine_spec_with_pool(POOL), Vec::new()),
    ];
    for number in 0..MACHINES_OF_EACH {
        for (kind, spec, seconds) in &mut kinds {
            let (name, created) = (format!("{kind}-{number}"), Instant::now());
            load.create_machine_from(&name, spec.clone()).await?;
            seconds.push((stopwatch.time_of(&name).await? - created).as_secs_f64());
            cleaned_up(&load).await?;
        }
    }
    let [dhcp, pool] = kinds.map(|(_, _, seconds)| percentile(seconds, 50));
    Ok(vec![
        Figure::new("ready_with_pool_over_dhcp", pool / dhcp).at_most(1.2),
        Figure::new("ready_with_dhcp_s", dhcp),
        Figure::new("ready_with_pool_s", pool),
    ])
}
