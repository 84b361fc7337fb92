//! Calls that go through the QEMU guest agent. Each holds a worker until the guest answers or time is up.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::{Request, without_nulls};
use crate::error::{ApiError, ApiResult, Layer, fail};
use crate::guest::Slot;
use crate::model::Vm;
use crate::sim::pass;
use crate::{Sim, Version};

const PING_TIMEOUT: Duration = Duration::from_secs(3);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const READ_CHUNK: u64 = 1 << 20;
const READ_LIMIT: u64 = 16 << 20;

/// An agent that has just answered a ping.
struct Session {
    sim: Sim,
    vmid: u32,
    slot: Arc<Slot>,
}

/// Whether the agent of a running VM answers a ping.
pub(super) async fn answers(sim: &Sim, vm: &Vm) -> bool {
    if vm.halted.is_some() {
        pass(sim.timings().silent_agent).await;
        return false;
    }
    Session::with(sim, vm).exchange("guest-ping", json!({}), PING_TIMEOUT).await.is_some()
}

pub(super) fn timeout_text(version: Version, vmid: u32, command: &str) -> String {
    let channel = if version == Version::V9 { "qga" } else { "qmp" };
    format!("VM {vmid} {channel} command '{command}' failed - got timeout")
}

impl Session {
    fn with(sim: &Sim, vm: &Vm) -> Self {
        Self { sim: sim.clone(), vmid: vm.vmid, slot: vm.guest.clone() }
    }

    async fn open(request: &Request) -> ApiResult<Self> {
        let vm = request.sim.state().load(request.host(), request.vmid())?.clone();
        if vm.get("agent").is_none() {
            fail!("No QEMU guest agent configured");
        }
        if !vm.is_running() {
            fail!("VM {} is not running", vm.vmid);
        }
        if !vm.agent_enabled() || !answers(&request.sim, &vm).await {
            fail!("QEMU guest agent is not running");
        }
        Ok(Self::with(&request.sim, &vm))
    }

    async fn exchange(&self, command: &str, arguments: Value, timeout: Duration) -> Option<Value> {
        let began = Instant::now();
        let exchange = async {
            let _only_client = self.slot.socket.lock().await;
            self.slot.get()?.agent(json!({"execute": command, "arguments": arguments})).await
        };
        let reply = tokio::time::timeout(timeout, exchange).await.ok().flatten();
        if reply.is_none() {
            pass(self.sim.timings().silent_agent.saturating_sub(began.elapsed())).await;
        }
        reply
    }

    /// The guest's whole reply, be it an error.
    async fn send(&self, command: &str, arguments: Value) -> ApiResult<Value> {
        let reply = self.exchange(command, arguments, COMMAND_TIMEOUT).await;
        reply.ok_or_else(|| ApiError::failed(timeout_text(self.sim.version(), self.vmid, command)))
    }

    async fn run(&self, command: &str, arguments: Value) -> ApiResult<Value> {
        let mut reply = self.send(command, arguments).await?;
        if let Some(description) = reply["error"]["desc"].as_str() {
            // pvedaemon dies on a reason phrase that is not Latin-1, and sends no reply at all.
            if description.chars().any(|c| u8::try_from(c).is_err()) {
                pass(COMMAND_TIMEOUT.min(2 * self.sim.timings().silent_agent)).await;
                return Err(ApiError::new(Layer::Front, 596, "Broken pipe"));
            }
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
