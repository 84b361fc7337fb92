//! `capve setup`: a least-privilege API token, as commands to run on a host or made through the API.

mod script;

use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use secrecy::ExposeSecret;

use super::{
    access::{self, Token, Wanted},
    ask::{Ask, Stop, say},
    print,
};
use crate::proxmox::privileges::quote;

const AFTER_HELP: &str = "\
With --apply, the PROXMOX_ variables go to standard output and all else to standard error. Without a
terminal nothing is asked, and a second factor comes from PROXMOX_OTP.

Examples:
  eval \"$(capve setup --apply)\"
  capve setup --apply --host pve1 --fingerprint AB:CD:... --password-stdin < password.txt
  capve setup --pve-version 9 | ssh root@pve1 sh
  capve setup --pve-version 8 --pool k8s --template 9000 --storage tank --bridge vmbr1";

/// Make a least-privilege API token with --apply, or print the commands that do it as root on one Proxmox host
#[derive(clap::Args, Debug)]
#[command(after_help = AFTER_HELP, mut_group("access", |group| group.requires("apply")))]
pub struct Args {
    /// Proxmox's major version, as `pveversion` shows it; --apply asks Proxmox instead
    #[arg(long, default_value = "9", value_parser = PossibleValuesParser::new(["8", "9"]).try_map(|major| major.parse::<u32>()))]
    pve_version: u32,
    #[command(flatten)]
    wanted: Wanted,
    /// Log in with a password, make the token through the API, and print the PROXMOX_ variables
    #[arg(long, help_heading = "Through the API")]
    apply: bool,
    /// Ask nothing, as without a terminal
    #[arg(short, long, requires = "apply", help_heading = "Through the API")]
    yes: bool,
    #[command(flatten, next_help_heading = "Through the API")]
    access: access::Args,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        if !self.apply {
            return print(&script::script(&self.wanted, self.pve_version));
        }
        match self.make_token().await {
            Ok(token) => print(&self.exports(&token)),
            Err(stop) => stop.report(),
        }
    }

    async fn make_token(&self) -> Result<Token, Stop> {
        let ask = Ask::new(self.yes);
        let session = self.access.log_in(ask).await?;
        let plan = session.plan(&self.wanted).await?;
        say(format_args!("This makes:\n  {}", plan.describe().join("\n  ")));
        // Without a terminal, --apply is consent enough.
        if ask.is_interactive() && !ask.confirm("Go ahead?", true)? {
            return Err("nothing was changed".to_owned().into());
        }
        let token = session.make_token(&plan).await?;
        say("Keep PROXMOX_SECRET: Proxmox never shows it again.");
        Ok(token)
    }

    /// The token's variables and those that its limits call for, as a POSIX shell reads them.
    fn exports(&self, token: &Token) -> String {
        let limits =
            [("PROXMOX_POOL", &self.wanted.pool), ("PROXMOX_FILE_STORAGE", &self.wanted.file_storage)];
        let limits = limits.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?.into())));
        let variables = token.variables().into_iter().chain(limits);
        variables.map(|(name, value)| format!("export {name}={}\n", quote(value.expose_secret()))).collect()
    }
}
