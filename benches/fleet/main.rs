//! The provider's binary under load, against `pve-sim` and a real API server. See `docs/performance.md`.
//!
//! [`load`] makes the machines and knows nothing of measuring; [`measure`] looks on from outside; [`provider`] is
//! all that either knows of the provider. The scenarios put them together.

mod addresses;
mod churn;
mod load;
mod measure;
mod provider;
mod realistic;
mod scale;

use anyhow::Result;
use capve_lab::{
    Plane,
    figures::{Figure, Figures},
};
use clap::{Parser, ValueEnum};
use tokio::{time::Duration, try_join};

#[derive(Parser)]
struct Args {
    /// What to run [default: all but churn]
    scenarios: Vec<Scenario>,
    /// How many machines the largest run of `scale` makes
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(1001..=40_000))]
    machines: u16,
    /// How long the churn lasts
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    minutes: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// calls_instant, rss_idle_mib
    Instant,
    /// ready_with_pool_over_dhcp
    Addresses,
    /// cpu_ratio, idle_calls_per_min, idle_writes_per_min, rss_1000_mib, rss_10000_mib
    Scale,
    /// ready_over_limit, calls_realistic
    Realistic,
    /// detect_p95_s
    Detect,
    /// silent_slowdown
    Silent,
    /// Machines are made, fail and are deleted; memory must stay flat
    Churn,
}

#[tokio::main]
async fn main() -> Result<()> {
    capve::proxmox::install_crypto();
    let args = Args::parse();
    run(&args).await?.report(if args.scenarios == [Scenario::Churn] { "churn.json" } else { "bench.json" })
}

async fn run(Args { scenarios, machines, minutes, .. }: &Args) -> Result<Figures> {
    let wants =
        |scenario| scenarios.contains(&scenario) || (scenarios.is_empty() && scenario != Scenario::Churn);
    let plane = Plane::start_without_managers().await?;
    let instant = only_if(wants(Scenario::Instant), scale::instant(&plane)).await?;
    let addresses = only_if(wants(Scenario::Addresses), addresses::run(&plane)).await?;
    // What takes all the CPU runs alone. What mostly waits runs side by side, each with its own controller.
    let fleet = if wants(Scenario::Scale) { Some(scale::grow((*machines).into()).await?) } else { None };
    let idle = async {
        match fleet {
            Some(fleet) => fleet.idle().await,
            None => Ok(Vec::new()),
        }
    };
    let (ready, detect, silent, scale, churn) = try_join!(
        only_if(wants(Scenario::Realistic), realistic::ready(&plane)),
        only_if(wants(Scenario::Detect), realistic::detect(&plane)),
        only_if(wants(Scenario::Silent), realistic::silent(&plane)),
        idle,
        only_if(wants(Scenario::Churn), churn::run(&plane, Duration::from_secs(60 * minutes))),
    )?;
    Ok(Figures([ready, detect, silent, instant, addresses, scale, churn].concat()))
}

async fn only_if(wanted: bool, scenario: impl Future<Output = Result<Vec<Figure>>>) -> Result<Vec<Figure>> {
    if wanted { scenario.await } else { Ok(Vec::new()) }
}
