//! What the guest agent runs in the load balancer, and what comes back.

use super::{Config, PROGRAM};

/// The script's exit status for a config that it did not load.
const REJECTED: i64 = 3;
const MAX_MESSAGE_CHARS: usize = 300;

/// A program for the guest agent to run. Both are safe to repeat, and both end in a [`Reply`].
#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub argv: Vec<String>,
    pub input: Option<String>,
}

impl Command {
    /// Asks HAProxy whether it serves, and which config.
    pub fn probe() -> Self {
        Self { argv: vec![PROGRAM.into(), "status".into()], input: None }
    }

    /// Validates the config, reloads without dropping a connection, and waits until it is served.
    pub fn apply(config: &Config) -> Self {
        let argv = vec![PROGRAM.into(), "apply".into(), config.digest().into()];
        Self { argv, input: Some(config.text().into()) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// `healthy_backends` pass the API server's check, or have not been checked yet.
    Serving {
        digest: String,
        healthy_backends: usize,
    },
    /// The new config was not loaded, for this reason. The old one stays.
    Rejected(String),
    NotServing(String),
}

impl Reply {
    /// Reads the result of a [`Command`] that ran to its end.
    pub fn read(exit_code: i64, stdout: &str, stderr: &str) -> Self {
        match exit_code {
            0 => {
                serving(stdout).unwrap_or_else(|| Self::NotServing("HAProxy's status cannot be read".into()))
            }
            REJECTED => Self::Rejected(telling_line(stderr)),
            _ => Self::NotServing(telling_line(stderr)),
        }
    }
}

fn serving(stdout: &str) -> Option<Reply> {
    let (digest, healthy) = stdout.trim().split_once(' ')?;
    let healthy_backends = healthy.parse().ok()?;
    (digest.len() <= 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| Reply::Serving { digest: digest.into(), healthy_backends })
}

/// HAProxy's first alert is the cause, and the rest follow from it.
fn telling_line(stderr: &str) -> String {
    let mut lines = stderr.lines().map(str::trim).filter(|line| !line.is_empty());
    let line = lines.clone().find(|line| line.starts_with("[ALERT]")).or_else(|| lines.next_back());
    line.unwrap_or("no reason was given")
        .chars()
        .filter(|c| !c.is_control())
        .take(MAX_MESSAGE_CHARS)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_status_means_serving() {
        assert_eq!(
            Reply::read(0, "00ff 2\r\n", ""),
            Reply::Serving { digest: "00ff".into(), healthy_backends: 2 }
        );
        for (exit_code, stdout) in [(0, ""), (0, "00ff"), (0, "<html> 2"), (0, "00ff -1"), (1, "00ff 2")] {
            assert!(matches!(Reply::read(exit_code, stdout, ""), Reply::NotServing(_)), "{stdout}");
        }
    }

    #[test]
    fn a_reason_is_one_short_clean_line() {
        let stderr = format!("[NOTICE] version\n[ALERT] bad\x1b{}\n[ALERT] Fatal errors\n", "é".repeat(1000));
        assert_eq!(
            Reply::read(REJECTED, "", &stderr),
            Reply::Rejected(format!("[ALERT] bad{}", "é".repeat(289)))
        );
    }
}
