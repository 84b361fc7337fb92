//! The running process: leadership, probes and shutdown.

mod health;
mod lease;
mod metrics;
mod signals;

use std::{net::SocketAddr, time::Duration};

use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

pub(crate) use self::signals::Signals;
use self::{health::Health, lease::Leadership};
use crate::{
    controllers::{self, Options},
    datacenter::Environment,
    proxmox::Client,
};

/// How long passes get to end at shutdown. Cutting one off is safe, as a crash is.
const DRAIN: Duration = Duration::from_secs(8);
/// How long a connection to the API server may be silent. When its address fails over, nothing else tells that the
/// connection is dead. This is longer than a watch stays open.
const API_SILENCE: Duration = Duration::from_secs(25);

pub struct Settings {
    pub options: Options,
    /// The namespace of the Lease. `None`: no leader election.
    pub lease_namespace: Option<String>,
    pub health_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub concurrency: usize,
    pub calls_per_host: usize,
    pub creates_per_host: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach Kubernetes; set KUBECONFIG, or run in a Pod: {0}")]
    Kube(#[from] kube::Error),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
    #[error("cannot handle signals: {0}")]
    Signals(#[from] std::io::Error),
    #[error("stopping, since the Lease was lost or could not be renewed in time")]
    Deposed,
}

pub async fn run(settings: Settings) -> Result<(), Error> {
    let Settings {
        options,
        lease_namespace,
        health_address,
        metrics_address,
        concurrency,
        calls_per_host,
        creates_per_host,
    } = settings;
    let (kube, shutdown) = (kubernetes().await?, shutdown_on_signal()?);
    let health = Health::default();
    for (address, router) in [(health_address, health.router()), (metrics_address, metrics::router())] {
        let Some(address) = address else { continue };
        health::serve(address, router).await.map_err(|error| Error::Listen(address, error))?;
    }
    info!(version = env!("CARGO_PKG_VERSION"), "capve starts");

    let mut leadership = lease_namespace.map(|namespace| Leadership::new(kube.clone(), &namespace, &options));
    if let Some(leadership) = &mut leadership {
        // A standby that is not ready would block the rolling update that is to make it the leader.
        health.set_ready(true);
        if shutdown.run_until_cancelled(leadership.acquire()).await.is_none() {
            return Ok(());
        }
        health.set_ready(false);
    }
    let environment = |wake| Environment {
        clock: Box::new(Timestamp::now),
        entropy: Box::new(rand::random),
        connect: Box::new(|credentials| Ok(Client::connect(credentials)?.with_observer(metrics::observer()))),
        wake,
        calls_per_host,
        creates_per_host,
    };
    let controllers = controllers::run(
        kube,
        options,
        concurrency,
        environment,
        || health.set_ready(true),
        shutdown.clone(),
    );
    let deposed = async {
        match &mut leadership {
            Some(leadership) => leadership.hold().await,
            None => std::future::pending().await,
        }
    };
    let overdue = async {
        shutdown.cancelled().await;
        health.set_ready(false);
        sleep(DRAIN).await;
    };
    tokio::select! {
        () = deposed => return Err(Error::Deposed),
        // A pass may still be under way, so the Lease is left to run out.
        () = overdue => {
            warn!("not every pass has ended; stopping all the same");
            return Ok(());
        }
        () = controllers => {}
    }
    if let Some(leadership) = &mut leadership {
        leadership.release().await;
    }
    Ok(())
}

async fn kubernetes() -> kube::Result<kube::Client> {
    let mut config = kube::Config::infer().await.map_err(kube::Error::InferConfig)?;
    (config.read_timeout, config.reset_reader_on_write) = (Some(API_SILENCE), true);
    config.try_into()
}

fn shutdown_on_signal() -> std::io::Result<CancellationToken> {
    let (mut signals, shutdown) = (Signals::listen()?, CancellationToken::new());
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        signals.next().await;
        info!("shutting down");
        trigger.cancel();
    });
    Ok(shutdown)
}
