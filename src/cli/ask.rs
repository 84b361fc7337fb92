//! The questions that commands ask. They go to standard error, so that standard output can be piped.

use std::{
    fmt::Display,
    io::{IsTerminal, Write, stderr, stdin},
    process::ExitCode,
};

use inquire::{Confirm, InquireError, Password, PasswordDisplayMode, Select, Text};
use secrecy::SecretString;

use super::fail;
use crate::proxmox;

/// What shells report for a command that Ctrl-C ended.
pub(crate) const INTERRUPTED: u8 = 130;

/// Why a command that asks questions ends early.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Stop {
    /// Ctrl-C or Escape at a question.
    #[error("interrupted")]
    Interrupted,
    #[error("{0}")]
    Failed(String),
}

impl Stop {
    /// Says why, and gives the exit code.
    pub fn report(self) -> ExitCode {
        match self {
            Self::Interrupted => {
                say("");
                ExitCode::from(INTERRUPTED)
            }
            Self::Failed(why) => fail(why),
        }
    }
}

impl From<String> for Stop {
    fn from(why: String) -> Self {
        Self::Failed(why)
    }
}

impl From<proxmox::Error> for Stop {
    fn from(error: proxmox::Error) -> Self {
        Self::Failed(error.message)
    }
}

impl From<InquireError> for Stop {
    fn from(error: InquireError) -> Self {
        match error {
            InquireError::OperationCanceled | InquireError::OperationInterrupted => Self::Interrupted,
            error => Self::Failed(format!("cannot ask in this terminal ({error}): give flags and --yes")),
        }
    }
}

/// Writes a line of progress to standard error.
pub(crate) fn say(line: impl Display) {
    // Progress that nobody reads is no reason to stop.
    let _ = writeln!(stderr(), "{line}");
}

/// Asks in a terminal. With `--yes` or without a terminal it asks nothing: a question then takes its default,
/// or fails and names its `flag`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    yes: bool,
    has_terminal: bool,
}

impl Ask {
    pub fn new(yes: bool) -> Self {
        Self { yes, has_terminal: stdin().is_terminal() && stderr().is_terminal() }
    }

    pub fn is_interactive(self) -> bool {
        self.has_terminal && !self.yes
    }

    /// A line of text, trimmed. It is asked for again until `parse` takes it.
    pub fn text<T, E: Display>(
        self,
        question: &str,
        flag: &str,
        default: Option<&str>,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Stop> {
        if !self.is_interactive() {
            let default = default.ok_or_else(|| self.unanswered(question, flag))?;
            return parse(default).map_err(|why| format!("{question} {default}: {why}; give {flag}").into());
        }
        loop {
            let mut prompt = Text::new(question);
            prompt.default = default;
            match parse(prompt.prompt()?.trim()) {
                Ok(answer) => return Ok(answer),
                Err(why) => say(format_args!("  {why}")),
            }
        }
    }

    /// One of `options`. `default` is an index into them. A single option is taken without asking.
    pub fn choose<T: Display>(
        self,
        question: &str,
        flag: &str,
        mut options: Vec<T>,
        default: Option<usize>,
    ) -> Result<T, Stop> {
        let default = default.filter(|index| *index < options.len());
        match (options.len(), default) {
            (0, _) => Err(format!("{question} There is none to choose from: give {flag}").into()),
            (1, _) => Ok(options.remove(0)),
            _ if self.is_interactive() => {
                Ok(Select::new(question, options).with_starting_cursor(default.unwrap_or(0)).prompt()?)
            }
            (_, Some(index)) => Ok(options.remove(index)),
            (_, None) => {
                let options: Vec<_> = options.iter().map(T::to_string).collect();
                Err(self.unanswered(question, &format!("{flag} with one of {}", options.join(", "))))
            }
        }
    }

    /// Yes or no. `--yes` answers yes; the mere lack of a terminal does not.
    pub fn confirm(self, question: &str, default: bool) -> Result<bool, Stop> {
        match (self.yes, self.has_terminal) {
            (true, _) => Ok(true),
            (false, true) => Ok(Confirm::new(question).with_default(default).prompt()?),
            (false, false) => Err(self.unanswered(question, "--yes")),
        }
    }

    /// A secret, which is not shown as it is typed.
    pub fn password(self, question: &str, flag: &str) -> Result<SecretString, Stop> {
        if !self.is_interactive() {
            return Err(self.unanswered(question, flag));
        }
        let prompt = Password::new(question).without_confirmation();
        Ok(prompt.with_display_mode(PasswordDisplayMode::Hidden).prompt()?.into())
    }

    fn unanswered(self, question: &str, flag: &str) -> Stop {
        let why = if self.yes { "with --yes" } else { "without a terminal" };
        format!("cannot ask \"{}\" {why}: give {flag}", question.trim_end_matches(':')).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YES: Ask = Ask { yes: true, has_terminal: true };
    const PIPED: Ask = Ask { yes: false, has_terminal: false };

    fn failure<T>(why: &str) -> Result<T, Stop> {
        Err(Stop::Failed(why.into()))
    }

    #[test]
    fn a_question_that_is_not_asked_takes_its_default_or_names_its_flag() {
        assert_eq!(YES.text("Workers:", "--workers", Some("2"), str::parse::<u8>), Ok(2));
        assert_eq!(
            YES.text("Workers:", "--workers", None, str::parse::<u8>),
            failure("cannot ask \"Workers\" with --yes: give --workers")
        );
        assert_eq!(PIPED.choose("Bridge:", "--bridge", vec!["a"], None), Ok("a"));
        assert_eq!(PIPED.choose("Bridge:", "--bridge", vec!["a", "b"], Some(1)), Ok("b"));
        assert_eq!(
            PIPED.choose("Bridge:", "--bridge", vec!["a", "b"], None),
            failure("cannot ask \"Bridge\" without a terminal: give --bridge with one of a, b")
        );
    }

    #[test]
    fn only_the_flag_consents_for_a_person() {
        assert_eq!(YES.confirm("Delete it?", false), Ok(true));
        assert_eq!(
            PIPED.confirm("Delete it?", true),
            failure("cannot ask \"Delete it?\" without a terminal: give --yes")
        );
    }
}
