//! Following a drain until its host is empty, or nothing more will leave it.

use std::{process::ExitCode, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::progress::{End, Progress};
use crate::{
    cli::{
        ask::{Stop, say},
        print,
        status::{Scope, Update, Updates},
    },
    overview::Tenant,
};

/// `clusters` are those that were told to drain `host`.
pub(super) async fn until_empty(
    scope: &Scope,
    clusters: &[String],
    host: &str,
    limit: Duration,
) -> Result<ExitCode, Stop> {
    let mut progress = Progress::new(host);
    let end = timeout(limit, follow(scope, clusters, &mut progress)).await.unwrap_or(Ok(End::TimedOut))?;
    print(&progress.summary(end));
    Ok(if end == End::Empty { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn follow(scope: &Scope, clusters: &[String], progress: &mut Progress) -> Result<End, Stop> {
    let (mut updates, started, mut is_out) = (Updates::start(scope), Instant::now(), false);
    loop {
        match updates.next().await? {
            Update::Objects(objects) => {
                if std::mem::take(&mut is_out) {
                    say("capve: the management cluster answers again");
                }
                let ours = Tenant::all(&objects).into_iter().filter(|it| clusters.contains(&it.name));
                let machines: Vec<_> = ours.flat_map(|tenant| tenant.machines).collect();
                for line in progress.observe(&machines, started.elapsed()) {
                    print(&format!("{}  {line}\n", Timestamp::now().strftime("%H:%M:%SZ")));
                }
            }
            Update::Outage(error) if !is_out => {
                say(format_args!("capve: {error}; trying again"));
                is_out = true;
            }
            Update::Outage(_) | Update::Tick => {}
        }
        // What was seen before an outage proves nothing.
        if let Some(end) = progress.end(started.elapsed()).filter(|_| !is_out) {
            return Ok(end);
        }
    }
}
