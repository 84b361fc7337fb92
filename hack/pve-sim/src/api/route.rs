//! What a call is made of: its path, privilege, parameters and handler.

use futures::future::BoxFuture;
use serde_json::Value;

use super::params::{Param, string, vmid};
use super::request::Request;
use super::wire;
use crate::Version;
use crate::error::ApiResult;
use crate::model::State;

/// The handler for an `async fn`.
macro_rules! slow {
    ($handler:path) => {
        $crate::api::route::Handler::Slow(|request| Box::pin($handler(request)))
    };
}
pub(super) use slow;

pub(crate) struct Route {
    pub method: &'static str,
    pub path: &'static str,
    /// Those in the path too.
    pub params: Vec<Param>,
    /// It runs in pvedaemon, and so needs one of the host's workers.
    pub protected: bool,
    pub since: Version,
    /// The host in the path answers it, and not the one that took the connection.
    pub(super) is_forwarded: bool,
    pub(super) needs: Needs,
    pub(super) handler: Handler,
    segments: Vec<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) enum Handler {
    Now(fn(&Request, &mut State) -> ApiResult<Value>),
    /// Its rows are cut to `start` and `limit`.
    Paged(fn(&Request, &State) -> ApiResult<Vec<Value>>),
    Slow(fn(Request) -> BoxFuture<'static, ApiResult<Value>>),
}

/// The privilege checked before anything else. Of several, one is enough.
pub(super) enum Needs {
    Nothing,
    /// A path and a privilege.
    On(&'static str, &'static str),
    OnRoot(&'static str),
    OnHost(&'static str),
    OnPool(&'static str),
    OnVm(&'static [&'static str]),
    OnStorage(&'static [&'static str]),
    /// The privileges on version 9.
    Agent(&'static [&'static str]),
    Custom(fn(&Request, &State) -> ApiResult<()>),
}

impl Needs {
    pub fn check(&self, request: &Request, state: &State) -> ApiResult<()> {
        let caller = state.caller(&request.token);
        let under = |root: &str, name: &str| format!("/{root}/{}", request.text(name));
        match *self {
            Self::Nothing => Ok(()),
            Self::On(path, privilege) => caller.need(path, &[privilege]),
            Self::OnRoot(privilege) => caller.need("/", &[privilege]),
            Self::OnHost(privilege) => caller.need(&under("nodes", "node"), &[privilege]),
            Self::OnPool(privilege) => caller.need(&under("pool", "poolid"), &[privilege]),
            Self::OnStorage(any_of) => caller.need(&under("storage", "storage"), any_of),
            Self::Agent(_) if state.version.major() == 8 => {
                caller.need(&under("vms", "vmid"), &["VM.Monitor"])
            }
            Self::OnVm(any_of) | Self::Agent(any_of) => caller.need(&under("vms", "vmid"), any_of),
            Self::Custom(check) => check(request, state),
        }
    }
}

/// `call` is a method and a path.
pub(super) fn route(call: &'static str, needs: Needs, handler: Handler) -> Route {
    let (method, path) = call.split_once(' ').unwrap_or_default();
    let segments: Vec<_> = path.split('/').collect();
    let names = segments.iter().copied().filter_map(placeholder);
    let params =
        names.map(|name| if name == "vmid" { vmid(name) } else { string(name) }.required()).collect();
    let is_forwarded = path.starts_with("/nodes/{node}");
    Route {
        method,
        path,
        params,
        protected: true,
        since: Version::V8Early,
        is_forwarded,
        needs,
        handler,
        segments,
    }
}

fn placeholder(segment: &'static str) -> Option<&'static str> {
    segment.strip_prefix('{')?.strip_suffix('}')
}

impl Route {
    pub(super) fn taking(mut self, params: impl IntoIterator<Item = Param>) -> Self {
        self.params.extend(params);
        self
    }

    /// Limits the length of a parameter in the path.
    pub(super) fn with_length(mut self, name: &str, characters: usize) -> Self {
        self.params
            .iter_mut()
            .filter(|param| param.name == name)
            .for_each(|param| param.max_length = Some(characters));
        self
    }

    pub(super) fn unprotected(self) -> Self {
        Self { protected: false, ..self }
    }

    pub(super) fn unforwarded(self) -> Self {
        Self { is_forwarded: false, ..self }
    }

    pub(super) fn since(self, since: Version) -> Self {
        Self { since, ..self }
    }

    /// Describes a parameter in the path that is more than a string.
    pub(super) fn with(mut self, param: Param) -> Self {
        self.params.retain(|other| other.name != param.name);
        self.taking([param.required()])
    }

    pub(super) fn is_upload(&self) -> bool {
        self.path.ends_with("/upload")
    }

    /// A volume's id or a network may hold slashes, so it takes the rest of the path.
    fn is_open_ended(&self) -> bool {
        self.path.ends_with("{volume}") || self.path.ends_with("{cidr}")
    }

    pub(super) fn matches(&self, given: &[&str]) -> bool {
        let wanted = &self.segments;
        (given.len() == wanted.len() || given.len() > wanted.len() && self.is_open_ended())
            && wanted
                .iter()
                .zip(given)
                .rev()
                .all(|(wanted, given)| wanted == given || wanted.starts_with('{'))
    }

    pub(super) fn path_parameters(&self, path: &str) -> impl Iterator<Item = (String, Vec<String>)> {
        let pairs = self.segments.iter().zip(path.splitn(self.segments.len(), '/'));
        pairs.filter_map(|(wanted, given)| Some((placeholder(wanted)?.into(), vec![wire::decode(given)])))
    }
}
