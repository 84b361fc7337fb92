//! What has changed in a drain, and whether it has ended. No I/O.

use std::time::Duration;

use crate::overview::Resident;

/// How long all that is left must stay stuck. The last machine to leave may have been in another's way.
const SETTLE: Duration = Duration::from_secs(3);
/// The same where a reason is older than this command, so that the manager may not have looked again yet.
const SETTLE_IF_OLD: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Empty,
    Stuck,
    TimedOut,
}

pub(super) struct Progress {
    host: String,
    /// The machines that are on the host, as they were last shown.
    left: Vec<Resident>,
    /// Those of them that have not changed since the first look. `None` before that.
    unchanged: Option<Vec<Resident>>,
    changed_at: Duration,
}

impl Progress {
    pub fn new(host: &str) -> Self {
        Self { host: host.into(), left: Vec::new(), unchanged: None, changed_at: Duration::ZERO }
    }

    /// Takes in the `machines` of all hosts at the time `now`, and gives a line for each change.
    pub fn observe(&mut self, machines: &[Resident], now: Duration) -> Vec<String> {
        let left: Vec<_> = machines.iter().filter(|machine| machine.is_on(&self.host)).cloned().collect();
        let departed = self.left.iter().filter(|old| left.iter().all(|new| new.name != old.name));
        let departed = departed.map(|old| match machines.iter().find(|new| new.name == old.name) {
            Some(new) => format!("{}: Moved: to {}", new.name, new.host),
            None => format!("{}: Gone", old.name),
        });
        let changed = left.iter().filter(|new| !self.left.contains(new)).map(line);
        let lines: Vec<_> = departed.chain(changed).collect();
        if !lines.is_empty() {
            self.changed_at = now;
        }
        self.unchanged.get_or_insert_with(|| left.clone()).retain(|machine| left.contains(machine));
        self.left = left;
        lines
    }

    pub fn end(&self, now: Duration) -> Option<End> {
        let settle = if self.unchanged.as_ref()?.is_empty() { SETTLE } else { SETTLE_IF_OLD };
        if self.left.is_empty() {
            return Some(End::Empty);
        }
        let is_stuck = self.left.iter().all(|machine| machine.is_stuck);
        (is_stuck && now >= self.changed_at + settle).then_some(End::Stuck)
    }

    pub fn summary(&self, end: End) -> String {
        let host = &self.host;
        let why = match end {
            End::Empty => return format!("No machine is left on {host}.\n"),
            End::TimedOut if self.unchanged.is_none() => {
                return format!(
                    "--timeout has passed before the machines could be read.\n{}\n",
                    goes_on(host)
                );
            }
            End::Stuck => "these machines cannot leave it",
            End::TimedOut => "--timeout has passed, and these machines are still on it",
        };
        let machines: String = self.left.iter().map(|machine| format!("  {}\n", line(machine))).collect();
        format!("{host} is not empty: {why}:\n{machines}{}\n", goes_on(host))
    }
}

pub(super) fn goes_on(host: &str) -> String {
    format!("The drain goes on. `capve drain {host}` follows it, and `capve uncordon {host}` ends it.")
}

fn line(Resident { name, step, message, .. }: &Resident) -> String {
    if message.is_empty() { format!("{name}: {step}") } else { format!("{name}: {step}: {message}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Machines as `name@host`, with `!` behind those that are stuck.
    fn machines(text: &str) -> Vec<Resident> {
        let machine = |word: &str| {
            let ((name, host), is_stuck) =
                (word.trim_end_matches('!').split_once('@').unwrap(), word.ends_with('!'));
            let step = if is_stuck { "CannotLeave" } else { "Migrating" }.into();
            Resident {
                name: name.into(),
                host: host.into(),
                target: None,
                step,
                message: String::new(),
                is_stuck,
            }
        };
        text.split_whitespace().map(machine).collect()
    }

    #[test]
    fn each_change_on_the_host_gives_one_line() {
        let mut progress = Progress::new("h");
        for (now, lines) in [
            ("a@H b@h c@other", &["a: Migrating", "b: Migrating"][..]),
            ("a@H b@h c@other!", &[]),
            ("a@other b@h!", &["a: Moved: to other", "b: CannotLeave"]),
            ("a@other", &["b: Gone"]),
        ] {
            assert_eq!(progress.observe(&machines(now), Duration::ZERO), lines);
        }
    }

    #[test]
    fn it_ends_when_the_host_is_empty_or_all_has_stayed_stuck() {
        for (looks, second, end) in [
            (&[][..], 99, None),
            (&[(0, "a@other!")], 0, Some(End::Empty)),
            (&[(0, "a@h! b@h")], 99, None),
            (&[(0, "a@h!")], 14, None),
            (&[(0, "a@h!"), (14, "a@h!")], 15, Some(End::Stuck)),
            (&[(0, "a@h"), (1, "a@h!")], 3, None),
            (&[(0, "a@h"), (1, "a@h!")], 4, Some(End::Stuck)),
            (&[(0, "a@h b@h"), (1, "a@h! b@h"), (50, "a@h!")], 52, None),
        ] {
            let mut progress = Progress::new("h");
            for (second, now) in looks {
                progress.observe(&machines(now), Duration::from_secs(*second));
            }
            assert_eq!(progress.end(Duration::from_secs(second)), end, "{looks:?} at {second}");
        }
    }
}
