//! `capve doctor`.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use encoding_rs_io::DecodeReaderBytes;

use super::{Output, fail, print};
use crate::{
    doctor::{self, Variables, manifest},
    proxmox::Credentials,
};

const MAX_FILE_BYTES: u64 = 8 << 20;

const AFTER_HELP: &str = "\
Credentials come from PROXMOX_URL, PROXMOX_TOKEN and PROXMOX_SECRET, and from PROXMOX_CA,
PROXMOX_FINGERPRINT or PROXMOX_INSECURE. Without --file, BRIDGE and the other variables of the
clusterctl templates say what cluster to check for.

Exit code: 0 if nothing failed, 1 if a check failed, 2 if the checks could not be run.

Examples:
  capve doctor
  capve doctor -f cluster.yaml
  clusterctl generate cluster demo --infrastructure pve | capve doctor -f - -o json";

/// Check, by reading only, that Proxmox and the token are fit to make a cluster
#[derive(clap::Args, Debug)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Check what these manifests need, or - for standard input [default: what the variables describe]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// How to print the findings
    #[arg(short, long, default_value = "text", ignore_case = true)]
    output: Output,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let credentials = Credentials::from_env();
        let variables = Variables::read(|name| std::env::var(name).ok());
        let report = match &self.file {
            None => doctor::examine_variables(credentials, &variables).await,
            Some(path) => {
                let examine = async {
                    doctor::examine_objects(credentials, &manifest::documents(&read(path)?)?, &variables)
                        .await
                };
                match examine.await {
                    Ok(report) => report,
                    Err(why) => {
                        let causes = variables.problems().into_iter().map(|problem| format!("\n  {problem}"));
                        return fail(format!("{}: {why}{}", path.display(), String::from_iter(causes)));
                    }
                }
            }
        };
        let printed = print(&match self.output {
            Output::Text => report.to_string(),
            Output::Json => format!("{:#}\n", serde_json::json!(report)),
        });
        if report.ok { printed } else { ExitCode::FAILURE }
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    // Windows PowerShell's `>` writes UTF-16, which kubectl reads too.
    let mut read = |source: &mut dyn Read| {
        DecodeReaderBytes::new(source).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)
    };
    let read = if path == "-" {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    if read.map_err(|error| error.to_string())? as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB: give one cluster's manifests", MAX_FILE_BYTES >> 20));
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text: give the manifests as YAML".into())
}
