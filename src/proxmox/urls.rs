//! The URLs of one set of credentials: which to try first, and which have asked to be left alone for a while.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderMap, Response, StatusCode, header};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use parking_lot::Mutex;
use tokio::time::Instant;

/// The pause after a 429 that names none.
const DEFAULT_PAUSE: Duration = Duration::from_secs(2);
/// A wrong `Retry-After` must not blind us for days.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// A URL is known by its index in the credentials.
pub(super) struct Urls {
    preferred: AtomicUsize,
    paused_until: Vec<Mutex<Option<Instant>>>,
}

impl Urls {
    pub fn new(count: usize) -> Self {
        Self { preferred: AtomicUsize::new(0), paused_until: (0..count).map(|_| Mutex::default()).collect() }
    }

    pub fn preferred(&self) -> usize {
        self.preferred.load(Relaxed)
    }

    /// Every URL, the preferred one first.
    pub fn in_order(&self) -> Vec<usize> {
        let (first, count) = (self.preferred(), self.paused_until.len());
        (first..first + count).map(|index| index % count).collect()
    }

    /// Prefers the next URL, if `index` was the preferred one.
    pub fn pass_over(&self, index: usize) {
        let next = (index + 1) % self.paused_until.len();
        _ = self.preferred.compare_exchange(index, next, Relaxed, Relaxed);
    }

    /// Pauses the URL if its `response` asks for that.
    pub fn heed<B>(&self, index: usize, response: &Response<B>) {
        let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
        if let Some(pause) = retry_after(response.headers()).or(is_limited.then_some(DEFAULT_PAUSE)) {
            let mut until = self.paused_until[index].lock();
            *until = (*until).max(Some(Instant::now() + pause.min(LONGEST_PAUSE)));
        }
    }

    /// How much longer the URL is paused.
    pub fn pause_of(&self, index: usize) -> Duration {
        self.paused_until[index].lock().map_or(Duration::ZERO, |until| until - Instant::now())
    }

    /// How long it is until some URL may be called.
    pub fn shortest_pause(&self) -> Duration {
        (0..self.paused_until.len()).map(|index| self.pause_of(index)).min().unwrap_or_default()
    }
}

/// `Retry-After` is a number of seconds or a date. A date is on the sender's clock, which `Date` shows.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| DateTimeParser::new().parse_timestamp(text(name)?).ok();
    if let Ok(seconds) = text(header::RETRY_AFTER)?.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let now = date(header::DATE).unwrap_or_else(Timestamp::now);
    date(header::RETRY_AFTER)?.duration_since(now).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause(status: u16, headers: &[(&str, &str)]) -> u64 {
        let start = Response::builder().status(status);
        let response = headers.iter().fold(start, |response, (name, value)| response.header(*name, *value));
        let urls = Urls::new(1);
        urls.heed(0, &response.body(()).unwrap());
        urls.shortest_pause().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_is_as_long_as_asked_within_reason() {
        assert_eq!(pause(429, &[("retry-after", " 120")]), 120);
        let dates =
            [("date", "Tue, 29 Dec 2026 10:00:00 GMT"), ("retry-after", "Tue, 29 Dec 2026 10:00:45 GMT")];
        assert_eq!(pause(503, &dates), 45);
        assert_eq!(pause(429, &[("retry-after", "soon")]), DEFAULT_PAUSE.as_secs());
        assert_eq!(pause(429, &[("retry-after", "18446744073709551615")]), LONGEST_PAUSE.as_secs());
        assert_eq!(pause(500, &[]), 0);
    }
}
