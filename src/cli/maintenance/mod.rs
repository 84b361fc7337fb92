//! `capve cordon`, `drain` and `uncordon`. They only edit the PveClusters' `spec.maintenance`; the manager does the rest.

mod edit;
mod follow;
mod progress;
mod write;

use std::{process::ExitCode, time::Duration};

use self::edit::Mode;
use super::{
    ask::{Stop, say},
    management::Management,
    print,
    status::Scope,
};
use crate::{
    api::{conditions::one_line, units::Span},
    overview::Tenant,
};

/// The host, and the clusters to tell of it.
#[derive(clap::Args)]
#[group(skip)]
struct Target {
    /// The Proxmox host
    #[arg(value_parser = edit::host_name)]
    host: String,
    /// Edit only these clusters, each NAME or NAMESPACE/NAME, as when another Proxmox has a host of the same name [default: all that use the host]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = |text: &str| Ok::<_, String>(one_line(text).to_lowercase()))]
    cluster: Vec<String>,
    #[command(flatten)]
    management: Management,
}

/// Keep new machines off a Proxmox host, in every cluster that uses it
#[derive(clap::Args)]
#[command(
    mut_arg("namespace", in_all_namespaces),
    after_help = "\
The machines that are on the host stay. A drain of it is stopped.

Exit status: 0 done, 2 could not run or could not edit a cluster."
)]
pub(super) struct Cordon {
    #[command(flatten)]
    target: Target,
}

/// Cordon a Proxmox host, have its machines migrate or be replaced, and follow until none is left
#[derive(clap::Args)]
#[command(
    mut_arg("namespace", in_all_namespaces),
    after_help = "\
The manager does the work, so the drain goes on when this command ends. VMs that are not capve's stay.

Examples:
  capve drain pve2 && ssh root@pve2 reboot
  capve drain pve2 --cluster demo --no-wait

Exit status: 0 no machine is left, 1 some cannot leave or the time is up, 2 could not run or could not
edit a cluster, 130 interrupted."
)]
pub(super) struct Drain {
    #[command(flatten)]
    target: Target,
    /// Only start the drain
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
    /// How long to follow the drain
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = |text: &str| Span(text.into()).duration())]
    timeout: Duration,
}

/// Let a Proxmox host take machines again, and stop its drain
#[derive(clap::Args)]
#[command(
    mut_arg("namespace", in_all_namespaces),
    after_help = "\
The machines that have left the host do not come back.

Exit status: 0 done, 2 could not run or could not edit a cluster."
)]
pub(super) struct Uncordon {
    #[command(flatten)]
    target: Target,
}

fn in_all_namespaces(namespace: clap::Arg) -> clap::Arg {
    namespace.help("Edit only the clusters of this namespace [default: all namespaces]")
}

impl Cordon {
    pub async fn run(self) -> ExitCode {
        self.target.set(Mode::Cordoned).await.map_or_else(Stop::report, |_| ExitCode::SUCCESS)
    }
}

impl Uncordon {
    pub async fn run(self) -> ExitCode {
        self.target.set(Mode::Open).await.map_or_else(Stop::report, |_| ExitCode::SUCCESS)
    }
}

impl Drain {
    pub async fn run(self) -> ExitCode {
        self.drain().await.unwrap_or_else(Stop::report)
    }

    async fn drain(&self) -> Result<ExitCode, Stop> {
        let (host, (scope, clusters)) = (&self.target.host, self.target.set(Mode::Drained).await?);
        if self.no_wait {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::select! {
            // The signal's handler is in place before the first line is printed.
            biased;
            Ok(()) = tokio::signal::ctrl_c() => {
                say(format_args!("\n{}", progress::goes_on(host)));
                Err(Stop::Interrupted)
            }
            code = follow::until_empty(&scope, &clusters, host, self.timeout) => code,
        }
    }
}

impl Target {
    /// Puts the host in `mode`. Gives where clusters were looked for, and the names of those that it concerns.
    async fn set(&self, mode: Mode) -> Result<(Scope, Vec<String>), Stop> {
        let (host, client) = (&self.host, self.management.connect().await?);
        let scope = Scope::new(client.clone(), !self.management.names_namespace());
        let all = Tenant::all(&scope.list().await.map_err(|error| error.to_string())?);
        let warning = edit::warn_if_unknown(&all, host);
        let mut tenants = edit::narrow(all, &self.cluster).map_err(|name| {
            format!(
                "no cluster called {name} runs on capve in {scope}; `capve status -A` lists those that do"
            )
        })?;
        tenants.retain(|tenant| mode.concerns(tenant, host));
        if let Some(warning) = warning.filter(|_| mode != Mode::Open || tenants.is_empty()) {
            say(format_args!("capve: warning: {warning}"));
        }
        if tenants.is_empty() {
            let verb = if mode == Mode::Open { "has cordoned" } else { "uses" };
            print(&format!("Nothing was edited: no cluster {verb} {host}.\n"));
        }
        let mut failed = 0;
        for Tenant { name, pve_cluster, .. } in &tenants {
            match write::set_mode(&client, pve_cluster.as_ref(), host, mode).await {
                Ok(before) => drop(print(&format!("{name}: {host} {}\n", mode.news(before)))),
                Err(error) => {
                    say(format_args!("capve: {name}: {error}"));
                    failed += 1;
                }
            }
        }
        if failed > 0 {
            let all = tenants.len();
            return Err(format!(
                "{failed} of {all} clusters could not be edited: mend that, and run this again"
            )
            .into());
        }
        Ok((scope, tenants.into_iter().map(|tenant| tenant.name).collect()))
    }
}
