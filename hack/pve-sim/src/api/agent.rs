//! Calls that go through the QEMU guest agent. Each holds a worker until the guest answers or time is up.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::{Request, without_nulls};
use crate::Version;
use crate::error::{ApiError, ApiResult, fail};
use crate::guest::Slot;
use crate::sim::pass;

const PING_TIMEOUT: Duration = Duration::from_secs(3);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const READ_CHUNK: u64 = 1 << 20;
const READ_LIMIT: u64 = 16 << 20;

/// An agent that has just answered a ping.
struct Session<'a> {
    request: &'a Request,
    slot: Arc<Slot>,
}

impl<'a> Session<'a> {
    async fn open(request: &'a Request) -> ApiResult<Self> {
        let (slot, enabled) = {
            let state = request.sim.state();
            let vm = state.load(request.host(), request.vmid())?;
            if vm.get("agent").is_none() {
                fail!("No QEMU guest agent configured");
            }
            if !vm.is_running() {
                fail!("VM {} is not running", vm.vmid);
            }
            (vm.guest.clone(), vm.agent_enabled())
        };
        let session = Self { request, slot };
        if !enabled || session.exchange("guest-ping", json!({}), PING_TIMEOUT).await.is_none() {
            fail!("QEMU guest agent is not running");
        }
        Ok(session)
    }

    async fn exchange(&self, command: &str, arguments: Value, timeout: Duration) -> Option<Value> {
        let began = Instant::now();
        let exchange = async {
            let _only_client = self.slot.socket.lock().await;
            self.slot.get()?.agent(json!({"execute": command, "arguments": arguments})).await
        };
        let reply = tokio::time::timeout(timeout, exchange).await.ok().flatten();
        if reply.is_none() {
            pass(self.request.sim.timings().silent_agent.saturating_sub(began.elapsed())).await;
        }
        reply
    }

    /// The guest's whole reply, be it an error.
    async fn send(&self, command: &str, arguments: Value) -> ApiResult<Value> {
        self.exchange(command, arguments, COMMAND_TIMEOUT).await.ok_or_else(|| {
            let channel = if self.request.sim.version() == Version::V9 { "qga" } else { "qmp" };
            ApiError::failed(format!(
                "VM {} {channel} command '{command}' failed - got timeout",
                self.request.vmid()
            ))
        })
    }

    async fn run(&self, command: &str, arguments: Value) -> ApiResult<Value> {
        let mut reply = self.send(command, arguments).await?;
        if let Some(description) = reply["error"]["desc"].as_str() {
            fail!("Agent error: {description}");
        }
        Ok(reply.get_mut("return").map(Value::take).unwrap_or_default())
    }
}

/// Perl's view of bytes: each is a character of its own.
fn decoded(base64: &Value) -> Option<String> {
    Some(BASE64_STANDARD.decode(base64.as_str()?).ok()?.into_iter().map(char::from).collect())
}

fn encoded(text: &str) -> ApiResult<String> {
    match text.chars().map(u8::try_from).collect::<Result<Vec<_>, _>>() {
        Ok(bytes) => Ok(BASE64_STANDARD.encode(bytes)),
        Err(_) => fail!("Wide character in subroutine entry"),
    }
}

/// These pass the guest's reply on, so its error comes with status 200.
pub(super) async fn query(request: Request, command: &str) -> ApiResult<Value> {
    let reply = Session::open(&request).await?.send(command, json!({})).await?;
    Ok(json!({"result": reply.get("return").unwrap_or(&reply)}))
}

pub(super) async fn file_read(request: Request) -> ApiResult<Value> {
    let session = Session::open(&request).await?;
    let handle = session.run("guest-file-open", json!({"path": request.text("file")})).await?;
    if let Some(offset) = request.number::<u64>("offset").filter(|offset| *offset > 0) {
        session.run("guest-file-seek", json!({"handle": handle, "offset": offset, "whence": "set"})).await?;
    }
    let wanted = request.number("count").unwrap_or(READ_LIMIT);
    let (mut content, mut read, mut ended) = (String::new(), 0, false);
    while read < wanted && !ended {
        let count = READ_CHUNK.min(wanted - read);
        let chunk = session.run("guest-file-read", json!({"handle": handle, "count": count})).await?;
        let text = match request.get("decode") {
            Some("0") => chunk["buf-b64"].as_str().map(Into::into),
            _ => decoded(&chunk["buf-b64"]),
        };
        content.push_str(&text.unwrap_or_default());
        let count = chunk["count"].as_u64().unwrap_or(0);
        read += count;
        ended = chunk["eof"] == true || count == 0;
    }
    session.run("guest-file-close", json!({"handle": handle})).await?;
    Ok(without_nulls(json!({"content": content, "bytes-read": read, "truncated": (!ended).then_some(1)})))
}

pub(super) async fn file_write(request: Request) -> ApiResult<Value> {
    let content = request.text("content");
    let content = if request.get("encode") == Some("0") { content.into() } else { encoded(content)? };
    let session = Session::open(&request).await?;
    let handle = session.run("guest-file-open", json!({"path": request.text("file"), "mode": "wb"})).await?;
    session.run("guest-file-write", json!({"handle": handle, "buf-b64": content})).await?;
    session.run("guest-file-close", json!({"handle": handle})).await?;
    Ok(Value::Null)
}

pub(super) async fn exec(request: Request) -> ApiResult<Value> {
    let Some((path, arguments)) = request.params.get("command").and_then(|command| command.split_first())
    else {
        fail!("command or input-data (or both) required");
    };
    let input = request.get("input-data").map(encoded).transpose()?;
    let arguments = json!({"path": path, "arg": arguments, "input-data": input, "capture-output": true});
    Session::open(&request).await?.run("guest-exec", without_nulls(arguments)).await
}

pub(super) async fn exec_status(request: Request) -> ApiResult<Value> {
    let pid = request.number::<i64>("pid");
    let mut status = Session::open(&request).await?.run("guest-exec-status", json!({"pid": pid})).await?;
    for (field, value) in status.as_object_mut().into_iter().flatten() {
        if let Some(flag) = value.as_bool() {
            *value = u8::from(flag).into();
        } else if field.ends_with("-data") {
            *value = decoded(value).into();
        }
    }
    Ok(status)
}
