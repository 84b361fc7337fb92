//! An authenticated request, as a handler sees it.

use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;

use super::params::Values;
use crate::error::ApiResult;
use crate::tasks::{Launch, Worker, is_success};
use crate::{Actor, Fault, Sim};

pub(super) struct Request {
    pub sim: Sim,
    /// The id of the token, or of the user who has logged in.
    pub token: String,
    /// The host that took the connection.
    pub receiver: String,
    /// Those in the path too.
    pub params: Values,
    pub upload: Option<Bytes>,
    pub fault: Option<Fault>,
}

impl Request {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.params.get(name)?.first().map(String::as_str)
    }

    /// A required parameter.
    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some("1")
    }

    pub fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        self.text(name).split([',', ';', ' ']).filter(|item| !item.is_empty())
    }

    /// The host in the path, where `localhost` is the one that took the connection.
    pub fn host(&self) -> &str {
        match self.text("node") {
            "localhost" => &self.receiver,
            host => host,
        }
    }

    pub fn vmid(&self) -> u32 {
        self.number("vmid").unwrap_or_default()
    }

    pub fn actor(&self) -> Actor {
        Actor::Token(self.token.clone())
    }

    pub fn page(&self, rows: Vec<Value>) -> Vec<Value> {
        let limit = Some(self.number("limit").unwrap_or(50)).filter(|limit| *limit > 0);
        rows.into_iter().skip(self.number("start").unwrap_or(0)).take(limit.unwrap_or(usize::MAX)).collect()
    }

    /// Starts a task about the VM in the path.
    pub fn fork<F>(self, kind: &'static str, body: impl FnOnce(Self, Worker) -> F) -> String
    where
        F: Future<Output = ApiResult<()>> + Send + 'static,
    {
        let (host, id) = (self.host().to_owned(), self.vmid().to_string());
        self.fork_on(host, kind, id, body)
    }

    pub fn fork_on<F>(
        mut self,
        host: String,
        kind: &'static str,
        id: String,
        body: impl FnOnce(Self, Worker) -> F,
    ) -> String
    where
        F: Future<Output = ApiResult<()>> + Send + 'static,
    {
        let launch = Launch { host, kind, id, token: self.token.clone(), fault: self.fault.take() };
        self.sim.clone().fork(launch, |worker| body(self, worker))
    }
}

/// For calls that may wait for their task: null if it ended well in time, its error if badly, else its id.
pub(super) async fn await_briefly(sim: &Sim, upid: String, seconds: Option<u64>) -> Result<Value, String> {
    let Some(seconds) = seconds else { return Ok(upid.into()) };
    match sim.await_task(&upid, Duration::from_secs(seconds)).await {
        None => Ok(upid.into()),
        Some(status) if is_success(&status) => Ok(Value::Null),
        Some(status) => Err(status),
    }
}

/// Perl leaves out what is not set.
pub(super) fn without_nulls(mut row: Value) -> Value {
    if let Some(fields) = row.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    row
}

/// `row` with the fields of `more`.
pub(super) fn merged(mut row: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (row.as_object_mut(), more) {
        fields.extend(more);
    }
    row
}
