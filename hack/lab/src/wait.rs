//! The lab's one way to wait.

use std::env;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

const PAUSE: Duration = Duration::from_millis(250);

/// Far more than anything takes, so that a busy machine makes a test slow and never makes it fail.
fn patience() -> Duration {
    Duration::from_secs(env::var("LAB_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(240))
}

/// Repeats `attempt` until it succeeds. When time is up, its last error says how things stood.
pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + patience();
    let mut last = anyhow!("no answer");
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(PAUSE).await;
    }
    Err(last.context(format!("waited {:?} for {what}", patience())))
}
