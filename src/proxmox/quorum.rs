//! Whether the host behind a URL has quorum. One without it still answers, from an old view of the cluster, and a
//! destroy there frees the disks before it fails. So no write, and no read that counts as proof, is sent to it.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, de::IgnoredAny};
use tokio::time::Instant;

use super::{Client, Error, ErrorKind, Host, Request, Result, memo::Memo, scalar};

/// How long a host's standing is believed. Corosync takes longer than this to notice a loss.
const STANDING_TTL: Duration = Duration::from_secs(2);
/// How long a token that was refused the cluster's status does not ask for it again.
const REFUSAL_TTL: Duration = Duration::from_secs(60);
const LAST_VMID: u32 = 999_999_999;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quorum {
    /// Proxmox was not asked, or the token may not ask and the host is in touch with exactly half of the cluster.
    /// A QDevice then decides.
    #[default]
    Unknown,
    Held,
    Lost,
}

/// How a host stands in its cluster.
#[derive(Clone, Debug, Default)]
pub(super) struct Standing {
    quorum: Quorum,
    /// The hosts that it is not in touch with.
    absent: BTreeSet<Host>,
    /// The host itself. Only the cluster's status names it.
    pub host: Option<Host>,
}

#[derive(Default)]
pub(super) struct Standings {
    by_url: Memo<usize, Result<Standing>>,
    from_refusals: Memo<usize, Result<Quorum>>,
    refused_at: Mutex<Option<Instant>>,
    /// The host that was asked last had no quorum.
    was_lost: AtomicBool,
}

/// A row of `/cluster/status` or of `/nodes`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "node", deserialize_with = "scalar::text")]
    name: Option<String>,
    status: Option<String>,
    #[serde(deserialize_with = "scalar::flag")]
    quorate: bool,
    #[serde(deserialize_with = "scalar::flag")]
    online: bool,
    #[serde(deserialize_with = "scalar::flag")]
    local: bool,
}

fn hosts_where(rows: &[Row], test: impl Fn(&Row) -> bool) -> BTreeSet<Host> {
    let hosts = rows.iter().filter(|row| row.kind == "node" && test(row));
    hosts.filter_map(|row| row.name.as_deref().map(Host::from)).collect()
}

impl Standing {
    /// From `/cluster/status`, where a host that is in no cluster has no row for one.
    fn told(rows: &[Row]) -> Self {
        let is_lost = rows.iter().any(|row| row.kind == "cluster" && !row.quorate);
        Self {
            quorum: if is_lost { Quorum::Lost } else { Quorum::Held },
            absent: hosts_where(rows, |row| !row.online),
            host: hosts_where(rows, |row| row.local).pop_first(),
        }
    }

    /// From `/nodes`, as if each host had one vote. A host that is `unknown` is a member that sends no samples.
    fn counted(rows: &[Row]) -> Self {
        let absent = hosts_where(rows, |row| row.status.as_deref() == Some("offline"));
        let quorum = match (2 * absent.len()).cmp(&rows.len()) {
            std::cmp::Ordering::Less => Quorum::Held,
            std::cmp::Ordering::Equal => Quorum::Unknown,
            std::cmp::Ordering::Greater => Quorum::Lost,
        };
        Self { quorum, absent, host: None }
    }

    fn unless_lost(&self) -> Result<Quorum> {
        if self.quorum != Quorum::Lost {
            return Ok(self.quorum);
        }
        let absent = self.absent.iter().map(Host::as_str).collect::<Vec<_>>().join(", ");
        let message = match &self.host {
            Some(host) if absent.is_empty() => format!("no quorum on {host}; see `pvecm status` there"),
            Some(host) => format!("no quorum on {host}, which has lost {absent}; see `pvecm status` there"),
            None => format!("no quorum: {absent} offline; see `pvecm status`"),
        };
        Err(Error::new(ErrorKind::NoQuorum, message))
    }
}

/// An outage while asking for the quorum leaves no write in doubt, since none has been sent yet.
fn before_any_write(error: Error) -> Error {
    match error.kind {
        ErrorKind::Unauthorized | ErrorKind::Untrusted => error,
        _ => Error { kind: ErrorKind::Unreachable, ..error },
    }
}

impl Client {
    pub(super) async fn standing(&self, url: usize) -> Result<Standing> {
        self.shared.standings.by_url.get(url, |_| STANDING_TTL, self.read_standing(url)).await
    }

    async fn read_standing(&self, url: usize) -> Result<Standing> {
        let standings = &self.shared.standings;
        let may_ask = standings.refused_at.lock().is_none_or(|at| at.elapsed() >= REFUSAL_TTL);
        let told = if may_ask { self.rows(url, "/cluster/status").await? } else { None };
        let standing = match told {
            Some(rows) => Standing::told(&rows),
            None => match Standing::counted(&self.rows(url, "/nodes").await?.unwrap_or_default()) {
                // Weighted votes, or `pvecm expected`, give quorum to fewer than half of the hosts.
                minority if minority.quorum == Quorum::Lost => {
                    Standing { quorum: self.quorum_from_refusal(url).await?, ..minority }
                }
                standing => standing,
            },
        };
        standings.was_lost.store(standing.quorum == Quorum::Lost, Relaxed);
        Ok(standing)
    }

    /// The rows at `route`, or `None` if Proxmox refuses them.
    async fn rows(&self, url: usize, route: &'static str) -> Result<Option<Vec<Row>>> {
        match self.call_at(url, &Request::get(route)).await {
            Ok(rows) => Ok(Some(rows)),
            Err(error) if error.is_outage() => Err(before_any_write(error)),
            Err(error) => {
                if error.kind == ErrorKind::Forbidden {
                    *self.shared.standings.refused_at.lock() = Some(Instant::now());
                }
                Ok(None)
            }
        }
    }

    /// Asks for a restore from standard input, which the API always refuses, with no task and no change. Proxmox checks
    /// the quorum first, so the words of the refusal tell it.
    async fn quorum_from_refusal(&self, url: usize) -> Result<Quorum> {
        let request = Request::post("/nodes/{node}/qemu").host(&Host::answering());
        let request = request.param("vmid", LAST_VMID).param("archive", "-");
        let ask = async {
            match self.call_at::<IgnoredAny>(url, &request).await {
                Err(error) if error.kind == ErrorKind::NoQuorum => Ok(Quorum::Lost),
                Err(error) if error.is_outage() => Err(before_any_write(error)),
                _ => Ok(Quorum::Held),
            }
        };
        self.shared.standings.from_refusals.get(url, |_| STANDING_TTL, ask).await
    }

    /// Fails unless the host behind `url` has quorum, and `host` shares it. A host that corosync has lost may still
    /// take forwarded calls over another network.
    pub(super) async fn admit(&self, url: usize, host: Option<&Host>) -> Result<()> {
        let mut standing = self.standing(url).await?;
        // A tie is settled only here, so that an idle manager beside a QDevice sends nothing but reads.
        if standing.quorum == Quorum::Unknown {
            standing.quorum = self.quorum_from_refusal(url).await?;
        }
        standing.unless_lost()?;
        match host.filter(|host| standing.absent.contains(*host)) {
            Some(host) => Err(Error::new(
                ErrorKind::HostUnreachable,
                format!("host {host} is offline, or cut off from the rest of the cluster"),
            )),
            None => Ok(()),
        }
    }

    /// Finds a URL whose host has quorum, and prefers it from now on. Fails if there is none.
    pub(crate) async fn require_quorum(&self) -> Result<()> {
        let urls = self.shared.urls.in_order();
        self.first_to_take(urls, |url| async move { self.admit(url, None).await.map(Ok) }).await
    }

    /// Like `require_quorum`, but asks anew: behind a reverse proxy, another host may answer from one call to the next.
    pub(crate) async fn confirm_quorum(&self) -> Result<()> {
        self.forget_standing(self.shared.urls.preferred());
        self.require_quorum().await
    }

    /// The quorum as it is now, or `Unknown` if there is no reason to doubt it: every host is online, and no call has
    /// been refused for the lack of it.
    pub(super) async fn quorum_if_in_doubt(&self, is_any_host_offline: bool) -> Result<Quorum> {
        if !is_any_host_offline && !self.shared.standings.was_lost.load(Relaxed) {
            return Ok(Quorum::Unknown);
        }
        self.forget_standing(self.shared.urls.preferred());
        let ask = |url| async move { self.standing(url).await?.unless_lost().map(Ok) };
        match self.first_to_take(self.shared.urls.in_order(), ask).await {
            Err(error) if error.kind == ErrorKind::NoQuorum => Ok(Quorum::Lost),
            quorum => quorum,
        }
    }

    pub(super) fn forget_standing(&self, url: usize) {
        self.shared.standings.by_url.forget(&url);
        self.shared.standings.from_refusals.forget(&url);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_count_finds_a_majority_a_tie_or_a_minority() {
        let counted = |statuses: &[&str]| {
            let row = |(n, status)| json!({"type": "node", "node": format!("pve{n}"), "status": status});
            let rows: Vec<Row> = from_value(statuses.iter().enumerate().map(row).collect()).unwrap();
            Standing::counted(&rows).quorum
        };
        assert_eq!(counted(&["online", "unknown", "offline"]), Quorum::Held);
        assert_eq!(counted(&["online", "offline"]), Quorum::Unknown);
        assert_eq!(counted(&["online", "offline", "offline"]), Quorum::Lost);
    }

    #[test]
    fn a_host_in_no_cluster_has_quorum() {
        let rows: Vec<Row> =
            from_value(json!([{"type": "node", "name": "pve", "online": 1, "local": 1}])).unwrap();
        let standing = Standing::told(&rows);
        assert_eq!((standing.quorum, standing.host), (Quorum::Held, Some("pve".into())));
    }
}
