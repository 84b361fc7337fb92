//! Getting a password and a second factor from the person, and a login for them.

use std::{
    env,
    io::{BufRead, IsTerminal, Read, stdin},
};

use secrecy::{ExposeSecret, SecretString, zeroize::Zeroizing};

use crate::{
    cli::ask::{Ask, Stop, say},
    proxmox::{self, Credentials, Gate, Login},
};

/// Few enough to stay clear of the count at which Proxmox locks a second factor.
const TRIES: usize = 3;
const MAX_PASSWORD_BYTES: u64 = 1024;

/// One of the two secrets of a login.
struct Factor {
    question: String,
    /// How to give it where nothing is asked.
    source: &'static str,
    given: Option<SecretString>,
    refusal: String,
}

pub(super) async fn log_in(gate: &Gate, user: &str, from_stdin: bool, ask: Ask) -> Result<Credentials, Stop> {
    let password = Factor {
        question: format!("Password of {user}:"),
        source: "--password-stdin, or set PROXMOX_PASSWORD",
        given: if from_stdin { Some(read_stdin()?) } else { variable("PROXMOX_PASSWORD") },
        refusal: format!("Proxmox refused the password of {user} (--login names another account)"),
    };
    let challenge = match password.offer(ask, async |secret| gate.log_in(user, secret).await).await? {
        Login::Accepted(credentials) => return Ok(credentials),
        Login::NeedsSecondFactor(challenge) if challenge.takes_a_code() => challenge,
        _ => return Err(needs_browser(user)),
    };
    let code = Factor {
        question: "Second factor (a code or a recovery key):".into(),
        source: "it in PROXMOX_OTP",
        given: variable("PROXMOX_OTP"),
        refusal: format!("Proxmox refused the second factor of {user}"),
    };
    match code.offer(ask, async |secret| gate.answer(&challenge, secret).await).await? {
        Login::Accepted(credentials) => Ok(credentials),
        _ => Err(needs_browser(user)),
    }
}

impl Factor {
    /// Sends the secret until Proxmox does not refuse it. Only a person at a terminal gets another try.
    async fn offer(
        mut self,
        ask: Ask,
        send: impl AsyncFn(&SecretString) -> proxmox::Result<Login>,
    ) -> Result<Login, Stop> {
        for tries_left in (0..if ask.is_interactive() { TRIES } else { 1 }).rev() {
            let secret = self.given.take().map_or_else(|| ask.password(&self.question, self.source), Ok)?;
            // Proxmox takes an empty value for a missing parameter, which would end the command.
            let login =
                if secret.expose_secret().is_empty() { Login::Refused } else { send(&secret).await? };
            match login {
                Login::Refused if tries_left > 0 => say(format_args!("{}. Try again.", self.refusal)),
                Login::Refused => {}
                login => return Ok(login),
            }
        }
        Err(self.refusal.into())
    }
}

fn needs_browser(user: &str) -> Stop {
    format!(
        "the second factor of {user} needs a browser: give --login another account, or run the commands that \
         `capve setup` prints on a host"
    )
    .into()
}

fn variable(name: &str) -> Option<SecretString> {
    env::var(name).ok().filter(|text| !text.is_empty()).map(|text| without_line_end(&text))
}

/// The first line of standard input.
fn read_stdin() -> Result<SecretString, String> {
    if stdin().is_terminal() {
        return Err(
            "--password-stdin would show the password as it is typed: pipe it in, or leave the flag out"
                .into(),
        );
    }
    let mut line = Zeroizing::new(String::new());
    let read = stdin().lock().take(MAX_PASSWORD_BYTES).read_line(&mut line);
    read.map_err(|error| format!("--password-stdin: {error}"))?;
    let password = Some(without_line_end(&line)).filter(|password| !password.expose_secret().is_empty());
    password.ok_or_else(|| "--password-stdin found no password on the first line of standard input".into())
}

/// Spaces stay, since they may be part of a password.
fn without_line_end(text: &str) -> SecretString {
    text.trim_end_matches(['\r', '\n']).into()
}
