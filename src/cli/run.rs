//! `capve run`: the controller.

use std::{
    io::IsTerminal,
    net::{SocketAddr, TcpListener},
    num::NonZeroUsize,
    process::ExitCode,
    str::FromStr,
};

use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches, ValueEnum, builder::BoolishValueParser};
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
// The Cluster API Operator appends its flags to those that the Deployment has, so the last of a name counts.
#[command(after_help = EXAMPLES, args_override_self = true)]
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
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    leader_elect: bool,
    /// Where that Lease is
    #[arg(long, value_name = "NAMESPACE", default_value = "capve-system")]
    leader_election_namespace: String,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9440")]
    health_addr: Listen,
    /// Where to serve /metrics; 0 turns it off
    #[arg(long, value_name = "ADDRESS", default_value = "0")]
    #[arg(visible_aliases = ["diagnostics-address", "metrics-bind-addr"])]
    metrics_addr: Listen,
    /// How many of one Cluster's machines are worked on at once
    #[arg(long, value_name = "N", default_value = "16")]
    #[arg(visible_alias = "max-concurrent-reconciles", alias = "pvemachine-concurrency")]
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
    /// The log's level as Cluster API counts it: debug from 4, trace from 5. RUST_LOG goes before it
    #[arg(long = "v", value_name = "N", default_value = "0")]
    verbosity: u32,
    #[command(flatten)]
    ignored: IgnoredFlags,
}

/// What the Cluster API Operator passes for settings that capve does not have. Refusing one would stop the manager.
const IGNORED_FLAGS: [&str; 11] = [
    "feature-gates",
    "insecure-diagnostics",
    "leader-elect-lease-duration",
    "leader-elect-renew-deadline",
    "leader-elect-retry-period",
    "leader-election-id",
    "profiler-address",
    "sync-period",
    "webhook-cert-dir",
    "webhook-host",
    "webhook-port",
];

/// Those of [`IGNORED_FLAGS`] that were given.
struct IgnoredFlags(Vec<&'static str>);

impl clap::Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        command.args(IGNORED_FLAGS.map(|name| Arg::new(name).long(name).num_args(0..=1).hide(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(IGNORED_FLAGS.into_iter().filter(|name| matches.contains_id(name)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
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
        start_log(self.log_format, self.verbosity);
        for flag in self.ignored.0 {
            tracing::warn!("--{flag} is ignored: capve has no such setting");
        }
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

fn start_log(format: LogFormat, verbosity: u32) {
    let level = match verbosity {
        ..4 => "info",
        4 => "debug",
        5.. => "trace",
    };
    // kube logs each failed connection as an error, also those to a workload cluster that is still booting. Whoever
    // made the request reports the failures that matter.
    let default = format!("warn,capve={level},kube_client::client::builder=off");
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default));
    let log =
        tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Run {
        #[command(flatten)]
        args: Args,
    }

    fn parse(flags: &str) -> Result<Args, clap::Error> {
        Run::try_parse_from(["run"].into_iter().chain(flags.split_whitespace())).map(|run| run.args)
    }

    #[test]
    fn leader_election_is_a_switch_or_takes_a_value_and_the_last_counts() {
        for (flags, expected) in [
            ("", false),
            ("--leader-elect", true),
            ("--leader-elect --leader-elect=true", true),
            ("--leader-elect --leader-elect=false", false),
        ] {
            assert_eq!(parse(flags).unwrap().leader_elect, expected, "{flags}");
        }
    }

    #[test]
    fn the_operator_s_flags_override_the_deployment_s_or_are_ignored() {
        let args = parse(
            "--metrics-addr=:8080 --diagnostics-address=127.0.0.1:8443 --v=4 --max-concurrent-reconciles=3 \
             --feature-gates=MachinePool=true,ClusterTopology=false --insecure-diagnostics=true",
        )
        .unwrap();
        assert_eq!(args.metrics_addr.0.map(|address| address.port()), Some(8443));
        assert_eq!((args.verbosity, args.concurrency.get()), (4, 3));
        assert_eq!(args.ignored.0, ["feature-gates", "insecure-diagnostics"]);
        assert!(parse("--feature-gate=A=true").is_err());
    }
}
