//! `capve completions`.

use clap::CommandFactory;
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  source <(capve completions bash)
  capve completions fish > ~/.config/fish/completions/capve.fish";

/// Print a shell's completions for capve
#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Args {
    pub fn script(&self) -> String {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Cli::command(), "capve", &mut script);
        String::from_utf8_lossy(&script).into_owned()
    }
}
