//! The wire to a QEMU guest agent: a line of JSON each way.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

/// Until the agent starts, what is sent only queues up, and a full socket would cut a request in half.
/// Only the first ping is sent; later ones wait for its answer.
const PING: &str = "guest-ping";
const PING_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Agent {
    socket: PathBuf,
    wire: Mutex<Option<Wire>>,
}

struct Wire {
    lines: Lines<BufReader<UnixStream>>,
    last_id: u64,
    ping_unanswered: bool,
}

impl Agent {
    pub fn at(socket: &Path) -> Self {
        Self { socket: socket.to_owned(), wire: Mutex::default() }
    }

    /// The agent's reply, or `None` for silence. The caller may give up at any point.
    pub async fn call(&self, request: Value) -> Option<Value> {
        let mut wire = self.wire.lock().await;
        if wire.is_none() {
            let lines = BufReader::new(UnixStream::connect(&self.socket).await.ok()?).lines();
            *wire = Some(Wire { lines, last_id: 0, ping_unanswered: false });
        }
        let reply = if request["execute"] == PING {
            timeout(PING_PATIENCE, wire.as_mut()?.exchange(request)).await.ok()?
        } else {
            wire.as_mut()?.exchange(request).await
        };
        if reply.is_none() {
            // The other end has closed the socket, so the next call connects again.
            *wire = None;
        }
        reply
    }
}

impl Wire {
    async fn exchange(&mut self, mut request: Value) -> Option<Value> {
        let is_ping = request["execute"] == PING;
        if !(is_ping && self.ping_unanswered) {
            self.last_id += 1;
            request["id"] = self.last_id.into();
            self.lines.get_mut().write_all(format!("{request}\n").as_bytes()).await.ok()?;
            self.ping_unanswered = is_ping;
        }
        // Replies to callers that gave up come first.
        loop {
            let line = self.lines.next_line().await.ok()??;
            if let Ok(Value::Object(mut reply)) = serde_json::from_str(&line)
                && reply.remove("id").is_some_and(|id| id == self.last_id)
            {
                self.ping_unanswered = false;
                return Some(reply.into());
            }
        }
    }
}
