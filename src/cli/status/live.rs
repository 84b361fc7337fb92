//! Printing a watch: a line for each change and, in a terminal, the present state under those lines.

use std::io::{self, Write};

use console::{Term, measure_text_width};
use jiff::Timestamp;

use super::{read::Scope, text};
use crate::{
    cli::Output,
    overview::{Entry, Overview},
};

pub(super) struct Printer {
    output: Output,
    /// `None` in a pipe, and for JSON.
    terminal: Option<Term>,
    /// The screen that is drawn under the timeline.
    drawn: String,
    place: String,
    is_one_cluster: bool,
    outage: Option<String>,
}

impl Printer {
    pub fn new(output: Output, scope: &Scope, is_one_cluster: bool) -> Self {
        let is_live =
            |terminal: &Term| matches!(output, Output::Text) && terminal.is_term() && !console::is_dumb();
        let terminal = Some(Term::buffered_stdout()).filter(is_live);
        Self {
            output,
            terminal,
            drawn: String::new(),
            place: scope.to_string(),
            is_one_cluster,
            outage: None,
        }
    }

    pub fn show(&mut self, entries: &[Entry], overview: &Overview, now: Timestamp) -> io::Result<()> {
        let lines = entries.iter().map(|entry| match self.output {
            Output::Text => Ok(text::timeline_entry(entry, self.is_one_cluster)),
            Output::Json => serde_json::to_string(entry).map(|line| line + "\n"),
        });
        let lines: String = lines.collect::<Result<_, _>>()?;
        let Some(terminal) = &self.terminal else { return io::stdout().write_all(lines.as_bytes()) };

        let outage = self.outage.as_ref().map(|outage| format!("Out of date: {outage}\n"));
        let screen = format!("\n{}{}", outage.unwrap_or_default(), text::screen(overview, &self.place, now));
        let (height, width) = terminal.size();
        let screen = fitted(&screen, height.into(), width.into());
        if lines.is_empty() && screen == self.drawn {
            return Ok(());
        }
        // The cursor stays visible and the modes as they are, so an interrupt leaves nothing to put back.
        terminal.move_cursor_up(rows(&self.drawn, width.into()))?;
        terminal.clear_to_end_of_screen()?;
        terminal.write_str(&format!("{lines}{screen}"))?;
        self.drawn = screen;
        terminal.flush()
    }

    /// Notes that the management cluster is out of reach, or with `None` that it answers.
    pub fn set_outage(&mut self, outage: Option<String>) -> io::Result<()> {
        let was_out = std::mem::replace(&mut self.outage, outage).is_some();
        match &self.outage {
            _ if self.terminal.is_some() => Ok(()),
            Some(outage) if !was_out => writeln!(io::stderr(), "capve: {outage}; trying again"),
            None if was_out => writeln!(io::stderr(), "capve: the management cluster answers again"),
            _ => Ok(()),
        }
    }
}

/// How many rows `text` takes in a terminal that wraps it.
fn rows(text: &str, width: usize) -> usize {
    text.lines().map(|line| measure_text_width(line).div_ceil(width.max(1)).max(1)).sum()
}

/// As much of `screen` as fits. Rows that have scrolled off the top cannot be drawn again.
fn fitted(screen: &str, height: usize, width: usize) -> String {
    const MORE: &str = "(more without --watch)\n";
    if rows(screen, width) < height {
        return screen.into();
    }
    let mut room = height.saturating_sub(rows(MORE, width) + 1);
    let fits = |line: &&str| room.checked_sub(rows(line, width)).inspect(|left| room = *left).is_some();
    screen.split_inclusive('\n').take_while(fits).chain([MORE]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_is_cut_to_leave_a_row_for_the_cursor() {
        let screen = format!("\n{}\n{}\nlast\n", "a".repeat(30), "界".repeat(16));
        assert_eq!(rows(&screen, 30), 5);
        assert_eq!(fitted(&screen, 6, 30), screen);
        assert_eq!(fitted(&screen, 5, 30), format!("\n{}\n(more without --watch)\n", "a".repeat(30)));
    }
}
