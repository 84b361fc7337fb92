//! `make test-cluster` and `make demo-cluster`: real Kubernetes clusters from the templates. See `docs/lab.md`.

mod bench;
mod control_plane;
mod dead_host;
mod faults;
mod first_cluster;
mod load_balancer;
mod record;
mod self_hosted;
mod service;
mod up;
mod upgrade;

use std::env;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use capve_lab::demo::{self, Door};
use capve_lab::real::{Helper, Network, RealCluster, RealLab, enclose};
use capve_lab::{Plane, scenario};
use clap::{Parser, Subcommand, ValueEnum};
use tokio::runtime::Runtime;

use crate::faults::FAULTS;

/// Real Kubernetes clusters in system containers, on a simulated Proxmox. It needs root.
#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    action: Action,
    /// This process is the copy that runs in the lab's namespaces
    #[arg(long, hide = true)]
    enclosed: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Run scenarios, one at a time
    Test {
        /// Names, or numbers from 1 to 6. Omitted: the first five
        scenarios: Vec<Scenario>,
    },
    /// Make, change and delete clusters with `capve up` and `capve down`
    Up,
    /// Time machines from the stock image and from a baked template
    Bench,
    /// Let real machines fail, and record their guests in tests/corpus
    Record {
        /// The faults' names. Omitted: all
        #[arg(value_parser = FAULTS.map(|fault| fault.name))]
        faults: Vec<String>,
    },
    /// Leave a cluster up, and print how to reach it
    Demo,
    /// The part of the demo that stays in the background
    #[command(hide = true)]
    KeepCluster,
    #[command(flatten)]
    Helper(Helper),
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Three Nodes, a Service across them, and a machine that fails and is replaced
    #[value(alias = "1")]
    FirstCluster,
    /// Three control-plane machines lose the one that holds the endpoint
    #[value(alias = "2")]
    ControlPlane,
    /// An upgrade by one minor version, and then a power cut
    #[value(alias = "3")]
    Upgrade,
    /// HAProxy, static addresses and a machine pool
    #[value(alias = "4")]
    LoadBalancer,
    /// The cluster runs the released provider, and manages itself
    #[value(alias = "5")]
    SelfHosted,
    /// The host of a control-plane machine dies, and comes back
    #[value(alias = "6")]
    DeadHost,
}

impl Scenario {
    /// Those that fit in twenty minutes on two cores.
    const USUAL: [Self; 5] =
        [Self::FirstCluster, Self::ControlPlane, Self::Upgrade, Self::LoadBalancer, Self::SelfHosted];

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// Like every scenario of the lab, it ends by deleting its cluster, which must leave nothing.
    async fn run(self, lab: &RealLab) -> Result<()> {
        match self {
            Self::FirstCluster => first_cluster::run(lab).await?,
            Self::ControlPlane => control_plane::run(lab).await?,
            Self::Upgrade => upgrade::run(lab).await?,
            Self::LoadBalancer => load_balancer::run(lab).await?,
            Self::SelfHosted => self_hosted::run(lab).await?,
            Self::DeadHost => dead_host::run(lab).await?,
        }
        lab.delete_clusters().await?;
        lab.say("The cluster is deleted, and nothing is left on Proxmox");
        lab.ensure_well_behaved()
    }
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(options: Options) -> Result<ExitCode> {
    match options.action {
        Action::Helper(helper) => helper.run()?,
        Action::Demo => {
            let mut background = Command::new(env::current_exe()?);
            background.arg("keep-cluster");
            demo::launch(background)?;
        }
        _ if !options.enclosed => {
            let arguments: Vec<_> =
                ["--enclosed".to_owned()].into_iter().chain(env::args().skip(1)).collect();
            if !enclose(&arguments)?.success() {
                return Ok(ExitCode::FAILURE);
            }
        }
        Action::Test { scenarios } if scenarios.is_empty() => {
            Runtime::new()?.block_on(test(&Scenario::USUAL))?;
        }
        Action::Test { scenarios } => Runtime::new()?.block_on(test(&scenarios))?,
        Action::Up => {
            Runtime::new()?.block_on(without_provider("up", up::run))?;
            println!("capve up and capve down passed");
        }
        Action::Bench => {
            Runtime::new()?.block_on(without_provider("bench", bench::run))?.report("bench.json")?
        }
        Action::Record { faults } => Runtime::new()?.block_on(record_faults(&faults))?,
        Action::KeepCluster => Runtime::new()?.block_on(keep_cluster())?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn test(scenarios: &[Scenario]) -> Result<()> {
    let named = scenarios.iter().map(|scenario| (scenario.name(), *scenario));
    in_turn(named, async |lab, scenario| scenario.run(lab).await).await?;
    println!("{} real-cluster scenarios passed", scenarios.len());
    Ok(())
}

/// Runs `case` in a management cluster in which `capve up` has yet to install capve.
async fn without_provider<T>(name: &str, case: impl AsyncFn(&RealLab, &Network) -> Result<T>) -> Result<T> {
    let network = Network::start().await?;
    let without_capve = scenario().in_plane(&Plane::start_without_provider().await?).without_controller();
    let lab = RealLab::start(&network, without_capve, name).await?;
    let outcome = case(&lab, &network).await;
    if outcome.is_err() {
        report(&lab).await;
    }
    outcome
}

async fn record_faults(names: &[String]) -> Result<()> {
    let named = FAULTS.iter().map(|fault| (fault.name.to_owned(), fault));
    let chosen = named.filter(|(name, _)| names.is_empty() || names.contains(name));
    in_turn(chosen, async |lab, fault| record::record(lab, fault).await).await
}

/// Gives each case a lab of its own, one at a time, and goes on after a failure.
async fn in_turn<T>(
    cases: impl Iterator<Item = (String, T)>,
    run: impl AsyncFn(&RealLab, T) -> Result<()>,
) -> Result<()> {
    let network = Network::start().await?;
    let mut failed = Vec::new();
    for (index, (name, case)) in cases.enumerate() {
        println!("==> {name}");
        let lab = RealLab::start(&network, scenario(), &format!("{name}-{}", index + 1)).await?;
        if let Err(error) = run(&lab, case).await {
            report(&lab).await;
            eprintln!("==> {name} FAILED: {error:#}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these real-cluster scenarios failed: {}", failed.join(", "));
    Ok(())
}

async fn keep_cluster() -> Result<()> {
    println!("==> One control-plane machine and two workers, from the default template");
    let network = Network::start().await?;
    let lab = RealLab::start(&network, scenario(), "demo").await?;
    let outcome = async {
        lab.cluster_template().workers(2).generate_unchanged().await?.create().await?;
        let cluster = RealCluster::connect(&lab).await?;
        cluster.wait_nodes(3).await?;
        println!(
            "\n$ kubectl get nodes -o wide\n{}",
            cluster.kubectl(&["get", "nodes", "-o", "wide"]).await?
        );
        cluster.kubeconfig_through(Door::to(lab.endpoint())?.address)
    };
    match outcome.await {
        Ok(kubeconfig) => demo::stay_up("demo-cluster", &kubeconfig, "get pods --all-namespaces").await,
        Err(error) => {
            report(&lab).await;
            Err(error)
        }
    }
}

async fn report(lab: &RealLab) {
    eprintln!("{}", lab.report().await);
    if let Err(error) = lab.save_guest_logs().await {
        eprintln!("The guests' logs could not be kept: {error:#}");
    }
}
