//! `capve status`: how clusters and their machines are doing. It only reads.

mod live;
mod read;
mod text;

use std::{io, process::ExitCode};

use jiff::Timestamp;
use kube::Client;

use self::live::Printer;
pub(super) use self::read::{Scope, Update, Updates};
use super::{
    Output,
    ask::Stop,
    management::{self, Management, object_name},
};
use crate::overview::{Objects, Overview, entries_between};

/// Show each machine's step, what needs a person, and why machines have failed
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  capve status                every cluster in the namespace
  capve status demo --watch   follow one cluster
  capve status -A -o json     every cluster, for a script

Exit status: 0 all is well or under way, 1 something needs a person, 2 could not run.")]
pub struct Args {
    /// A Cluster [default: all that run on capve]
    cluster: Option<String>,
    #[command(flatten)]
    management: Management,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Print each change as it happens, until interrupted or until CLUSTER is gone
    #[arg(short, long)]
    watch: bool,
    /// How to print it; with --watch, JSON is one change to a line
    #[arg(short, long, value_name = "FORMAT", value_enum, ignore_case = true, default_value_t)]
    output: Output,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Management(#[from] management::Error),
    #[error(
        "{0} is not installed here: choose the management cluster with --kubeconfig or --context, or run \
         `clusterctl init --infrastructure pve`"
    )]
    NotInstalled(&'static str),
    #[error("no cluster called {name} runs on capve in {place}; `capve status -A` lists those that do")]
    NoSuchCluster { name: String, place: String },
    #[error(transparent)]
    Output(#[from] io::Error),
}

impl Args {
    pub async fn run(self) -> ExitCode {
        match self.show().await {
            Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
            outcome => outcome.unwrap_or_else(super::fail),
        }
    }

    async fn show(&self) -> Result<ExitCode, Error> {
        let only = self.cluster.as_deref().map(object_name).transpose()?;
        let scope = Scope::new(self.management.connect().await?, self.all_namespaces);
        let (objects, now) = (scope.list().await?, Timestamp::now());
        let overview = Overview::of(&objects, only, now);
        if let Some(name) = only.filter(|_| overview.clusters.is_empty()) {
            return Err(Error::NoSuchCluster { name: name.into(), place: scope.to_string() });
        }
        if self.watch {
            let printer = Printer::new(self.output, &scope, only.is_some() && !self.all_namespaces);
            let is_gone = async |overview: &Overview| only.filter(|_| overview.clusters.is_empty()).map(drop);
            return follow(&scope, objects, only, printer, is_gone).await.map(|()| ExitCode::SUCCESS);
        }
        let printed = super::print(&match self.output {
            Output::Text => text::screen(&overview, &scope.to_string(), now),
            Output::Json => serde_json::to_string_pretty(&overview).map_err(io::Error::from)? + "\n",
        });
        Ok(if printed == ExitCode::SUCCESS && overview.needs_person { ExitCode::from(1) } else { printed })
    }
}

/// Shows one cluster as `--watch` does, until `outcome` has one.
pub(super) async fn follow_cluster<T>(
    client: Client,
    name: &str,
    outcome: impl AsyncFnMut(&Overview) -> Option<T>,
) -> Result<T, Stop> {
    let scope = Scope::new(client, false);
    let printer = Printer::new(Output::Text, &scope, true);
    let followed = async { follow(&scope, scope.list().await?, Some(name), printer, outcome).await };
    followed.await.map_err(|error| error.to_string().into())
}

/// Prints what changes from `objects` on, until `outcome` has one. It outlasts an outage of the API server.
async fn follow<T>(
    scope: &Scope,
    mut objects: Objects,
    only: Option<&str>,
    mut printer: Printer,
    mut outcome: impl AsyncFnMut(&Overview) -> Option<T>,
) -> Result<T, Error> {
    let (mut shown, mut updates) = (Overview::default(), Updates::start(scope));
    loop {
        let now = Timestamp::now();
        let overview = Overview::of(&objects, only, now);
        printer.show(&entries_between(&shown, &overview, now), &overview, now)?;
        if let Some(outcome) = outcome(&overview).await {
            return Ok(outcome);
        }
        shown = overview;
        match updates.next().await? {
            Update::Tick => {}
            Update::Objects(latest) => {
                objects = *latest;
                printer.set_outage(None)?;
            }
            Update::Outage(error) => printer.set_outage(Some(error.to_string()))?,
        }
    }
}
