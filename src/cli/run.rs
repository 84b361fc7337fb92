//! `capve run`: the controller.

use std::{
    io::IsTerminal,
    net::{SocketAddr, TcpListener},
    num::NonZeroUsize,
    process::ExitCode,
    str::FromStr,
};

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

use crate::{
    controllers::{Options, SecretName},
    manager::{self, Settings},
};

const EXAMPLES: &str = "\
Examples:
  capve run --default-credentials capve-system/capve-credentials
  KUBECONFIG=management.yaml capve run --namespace team-a";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Handle objects in this namespace only [default: all]
    #[arg(long)]
    namespace: Option<String>,
    /// Handle only objects whose label cluster.x-k8s.io/watch-filter has this value
    #[arg(long, value_name = "VALUE")]
    watch_filter: Option<String>,
    /// The Secret for PveClusters that have no credentialsRef
    #[arg(long, value_name = "NAMESPACE/NAME")]
    default_credentials: Option<SecretName>,
    /// The namespaces that may use that Secret [default: all]
    #[arg(long, value_name = "NAMESPACES", value_delimiter = ',')]
    default_credentials_namespaces: Vec<String>,
    /// Work only while holding a Lease, so that replicas can stand by
    #[arg(long)]
    leader_elect: bool,
    /// Where that Lease is
    #[arg(long, value_name = "NAMESPACE", default_value = "capve-system")]
    leader_election_namespace: String,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9440")]
    health_addr: Listen,
    /// Where to serve /metrics; 0 turns it off
    #[arg(long, value_name = "ADDRESS", default_value = "0")]
    metrics_addr: Listen,
    /// How many of one Cluster's machines are worked on at once
    #[arg(long, value_name = "N", default_value = "16")]
    concurrency: NonZeroUsize,
    /// How many API calls one Proxmox host gets at once, beside two to guest agents
    #[arg(long, value_name = "N", default_value = "2")]
    calls_per_host: NonZeroUsize,
    /// How many VMs are cloned or imported for one Proxmox host at once
    #[arg(long, value_name = "N", default_value = "4")]
    creates_per_host: NonZeroUsize,
    /// The format of the log; RUST_LOG sets its level
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Clone)]
struct Listen(Option<SocketAddr>);

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.trim() {
            "0" | "" => return Ok(Self(None)),
            // Where there is IPv6, this takes both families.
            port if port.starts_with(':') && TcpListener::bind("[::1]:0").is_ok() => format!("[::]{port}"),
            port if port.starts_with(':') => format!("0.0.0.0{port}"),
            address => address.to_owned(),
        };
        address
            .parse()
            .map(|address| Self(Some(address)))
            .map_err(|_| "write it as :9440, 127.0.0.1:9440 or [::]:9440")
    }
}

impl Args {
    pub async fn run(self) -> ExitCode {
        start_log(self.log_format);
        // Manifests pass an unset variable on as an empty value.
        let given = |text: String| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let settings = Settings {
            options: Options {
                namespace: self.namespace.and_then(given),
                watch_filter: self.watch_filter.and_then(given),
                default_credentials: self.default_credentials,
                default_credentials_namespaces: self
                    .default_credentials_namespaces
                    .into_iter()
                    .filter_map(given)
                    .collect(),
            },
            lease_namespace: self.leader_elect.then_some(self.leader_election_namespace),
            health_address: self.health_addr.0,
            metrics_address: self.metrics_addr.0,
            concurrency: self.concurrency.get(),
            calls_per_host: self.calls_per_host.get(),
            creates_per_host: self.creates_per_host.get(),
        };
        match manager::run(settings).await {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                tracing::error!("{error}");
                ExitCode::FAILURE
            }
        }
    }
}

fn start_log(format: LogFormat) {
    // kube logs each failed connection as an error, also those to a workload cluster that is still booting. Whoever
    // made the request reports the failures that matter.
    let default = "warn,capve=info,kube_client::client::builder=off";
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default));
    let log =
        tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}
