//! What a pool remembers, in one annotation. Losing it costs a pause or a number, and never a machine.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Member;
use crate::{
    remediation::{RUN, replacement_pause},
    time::{after, between},
};

/// So that a member's name fits a hostname.
const MAX_STEM: usize = 47;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The highest number that a member has had.
    last_number: u32,
    /// How often in a row unhealthy members have been replaced.
    rounds: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_round: Option<Timestamp>,
}

impl Record {
    pub fn load(text: Option<&str>) -> Self {
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn note_members(&mut self, members: &[Member]) {
        let numbers = members.iter().filter_map(|member| member.name.rsplit('-').next()?.parse().ok());
        self.last_number = numbers.fold(self.last_number, u32::max);
    }

    /// The names of the next members. A pass that repeats a broken one asks for the same names, so
    /// nothing is made twice, and no name is used again while its Node may linger.
    pub fn next_names(&self, pool: &str, uid: &str) -> impl Iterator<Item = String> + use<> {
        let stem = pool[..pool.floor_char_boundary(MAX_STEM)].trim_end_matches(['.', '-']);
        let prefix = format!("{stem}-{}", hex::encode(&Sha256::digest(uid)[..2]));
        (u64::from(self.last_number) + 1..).map(move |number| format!("{prefix}-{number}"))
    }

    /// How long unhealthy members have yet to wait.
    pub fn pause(&self, now: Timestamp) -> Duration {
        let pause = replacement_pause(self.rounds);
        // A clock that was set back must not hold replacements up.
        self.last_round.filter(|at| *at <= now).map_or(Duration::ZERO, |at| between(now, after(at, pause)))
    }

    pub fn note_round(&mut self, now: Timestamp) {
        let continues = self.last_round.is_some_and(|at| between(at, now) < RUN);
        self.rounds = if continues { self.rounds.saturating_add(1) } else { 1 };
        self.last_round = Some(now);
    }
}
