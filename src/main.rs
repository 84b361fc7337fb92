use std::process::ExitCode;

use clap::Parser;

#[tokio::main]
async fn main() -> ExitCode {
    capve::proxmox::install_crypto();
    capve::cli::Cli::parse().run().await
}
