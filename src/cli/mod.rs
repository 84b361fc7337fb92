//! The command line.

mod access;
mod adopt;
mod ask;
mod bake;
mod completions;
mod diagnose;
mod doctor;
mod down;
mod downloads;
mod maintenance;
mod management;
mod orphans;
mod run;
mod setup;
mod status;
mod store;
mod survey;
mod up;
mod values;

use std::{
    io::{ErrorKind, Write, stderr, stdout},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  capve up demo                                     make a cluster, and follow it until it is ready
  capve setup --pve-version 9 | ssh root@pve1 sh    make an API token
  capve doctor -f cluster.yaml                      check Proxmox before making a cluster
  capve bake                                        make a VM template with Kubernetes installed
  capve status --watch                              follow the machines as they come up
  capve drain pve2                                  empty a host before its maintenance
  capve adopt demo --dry-run                        plan the takeover of a cluster from the IONOS provider
  capve help diagnose                               find out why a VM did not join";

/// A Cluster API infrastructure provider for Proxmox VE.
#[derive(Parser)]
#[command(name = "capve", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Up(Box<up::Args>),
    Down(down::Args),
    Bake(Box<bake::Args>),
    /// Run the controller
    Run(run::Args),
    /// Print the CustomResourceDefinitions
    Crds,
    Status(status::Args),
    Cordon(maintenance::Cordon),
    Drain(maintenance::Drain),
    Uncordon(maintenance::Uncordon),
    Adopt(adopt::Args),
    Diagnose(diagnose::Args),
    Orphans(orphans::Args),
    Setup(setup::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Output {
    #[default]
    Text,
    Json,
}

impl Cli {
    pub async fn run(self) -> ExitCode {
        match self.command {
            Command::Up(args) => args.run().await,
            Command::Down(args) => args.run().await,
            Command::Bake(args) => args.run().await,
            Command::Run(args) => args.run().await,
            Command::Crds => crds(),
            Command::Status(args) => args.run().await,
            Command::Cordon(args) => args.run().await,
            Command::Drain(args) => args.run().await,
            Command::Uncordon(args) => args.run().await,
            Command::Adopt(args) => args.run().await,
            Command::Diagnose(args) => args.run().await,
            Command::Orphans(args) => args.run().await,
            Command::Setup(args) => args.run().await,
            Command::Doctor(args) => args.run().await,
            Command::Completions(args) => print(&args.script()),
        }
    }
}

fn crds() -> ExitCode {
    let documents = crate::api::crds::all().into_iter().map(|crd| serde_saphyr::to_string(&crd));
    match documents.collect::<Result<Vec<_>, _>>() {
        Ok(documents) => print(&documents.join("---\n")),
        Err(error) => fail(error),
    }
}

/// Writes to standard output. Unlike `print!`, it does not panic when the reader has gone.
fn print(text: &str) -> ExitCode {
    match stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => fail(error),
        _ => ExitCode::SUCCESS,
    }
}

/// Says why the command could not run.
fn fail(error: impl std::fmt::Display) -> ExitCode {
    // If standard error is closed too, the exit status still tells.
    let _ = writeln!(stderr(), "capve: {error}");
    ExitCode::from(2)
}
