//! `pve-sim`: a simulated Proxmox VE cluster on a loopback port.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use clap::{Parser, ValueEnum};
use pve_sim::{Host, Outcome, Script, Sim, Timings, Token, Version, World};
use tokio::signal::unix::{SignalKind, signal};

/// Simulates the API of a Proxmox VE cluster, until it is interrupted.
///
/// Once it listens it prints its URL, token, CA and fingerprint, as shell variables.
#[derive(Parser)]
#[command(after_help = "Example:\n  pve-sim --version 8 --listen 127.0.0.1:8006 --realistic")]
struct Args {
    /// A YAML or JSON description of the cluster, which the other flags override [default: a small homelab]
    #[arg(long, value_name = "FILE")]
    world: Option<PathBuf>,
    /// The version of Proxmox VE: 8 (8.4), 8.2, 9 (9.2) or 9.0 [default: 9]
    #[arg(long)]
    version: Option<Version>,
    /// Hosts pve1 to pveN [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    hosts: Option<u8>,
    /// A loopback address; port 0 takes a free one
    #[arg(long, default_value = "127.0.0.1:8006")]
    listen: SocketAddr,
    /// The only token, with every privilege
    #[arg(long, value_name = "USER@REALM!NAME=SECRET")]
    token: Option<String>,
    /// Let tasks and guests take time
    #[arg(long)]
    realistic: bool,
    /// How every guest's bootstrap ends
    #[arg(long, value_enum, default_value = "success")]
    guests: Guests,
    /// Also write the CA's certificate here
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Guests {
    Success,
    KubeadmFails,
    KubeadmFailureMasked,
    Hangs,
    NoCloudInit,
}

impl Args {
    fn world(&self) -> Result<World> {
        let mut world = match &self.world {
            None => World::default(),
            Some(file) => {
                let context = || format!("--world {}", file.display());
                World::parse(&std::fs::read_to_string(file).with_context(context)?).with_context(context)?
            }
        };
        world.version = self.version.unwrap_or(world.version);
        if let Some(hosts) = self.hosts {
            world.hosts = (1..=hosts).map(|n| Host::new(&format!("pve{n}"))).collect();
        }
        if let Some(token) = &self.token {
            let (id, secret) =
                token.trim().split_once('=').context("--token: give it as user@realm!name=secret")?;
            ensure!(
                !secret.is_empty() && !secret.contains('='),
                "--token: the secret must not be empty or hold '='"
            );
            world.tokens = vec![Token::admin(id, secret)];
        }
        if self.realistic {
            world.timings = Timings::realistic();
        }
        Ok(world)
    }

    fn script(&self) -> Script {
        let script = Script::new(match self.guests {
            Guests::Success => Outcome::Success,
            Guests::KubeadmFails => Outcome::KubeadmFails,
            Guests::KubeadmFailureMasked => Outcome::KubeadmFailureMasked,
            Guests::Hangs => Outcome::Hangs,
            Guests::NoCloudInit => Outcome::NoCloudInit { sentinel: false },
        });
        if self.realistic { script.delays(Duration::from_secs(30), Duration::from_secs(90)) } else { script }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let filter = tracing_subscriber::EnvFilter::from_default_env();
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();

    let world = args.world()?;
    let token = world.tokens.first().cloned().context("tokens: the world needs at least one")?;
    let (sim, script) = (Sim::new(world)?, args.script());
    sim.keep_calls(false);
    sim.set_guests(move |_| script.guest());
    let mut terminate = signal(SignalKind::terminate())?;
    let server = sim.serve_at(None, args.listen).await?;
    if let Some(file) = &args.ca_file {
        std::fs::write(file, server.ca_pem()).with_context(|| format!("--ca-file {}", file.display()))?;
    }

    for (name, value) in [
        ("URL", &*server.url()),
        ("TOKEN", &token.id),
        ("SECRET", &token.secret),
        ("CA", &BASE64_STANDARD.encode(server.ca_pem())),
        ("FINGERPRINT", server.fingerprint()),
    ] {
        println!("export PROXMOX_{name}='{}'", value.replace('\'', r"'\''"));
    }
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
        _ = terminate.recv() => Ok(()),
    }
}
