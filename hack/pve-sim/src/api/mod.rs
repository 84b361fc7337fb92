//! The way of a request: faults, authentication, forwarding, a worker, privileges, parameters, the handler.

mod account_routes;
mod acl;
mod agent;
mod backup;
mod clone;
mod cluster;
mod config;
mod create;
mod destroy;
mod disks;
mod download;
mod firewall;
mod formats;
mod ha;
mod login;
mod migrate;
mod multipart;
mod nodes;
pub(crate) mod params;
mod pools;
mod power;
mod request;
mod route;
pub(crate) mod routes;
mod sections;
mod status;
mod storage;
mod storage_config;
mod suspend;
mod tasks;
mod upload;
mod users;
mod vm_options;
mod wire;

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};

use self::request::{Request, without_nulls};
use self::route::{Handler, Route};
use self::wire::Parsed;
use crate::error::{ApiError, ApiResult, Layer};
use crate::sim::{detach, pass};
use crate::{Call, Fault, Sim, Version};

const FORWARDING_TIMEOUT: Duration = Duration::from_secs(30);

impl Sim {
    /// Serves a request as the first host that is on would.
    pub async fn handle(&self, request: http::Request<Bytes>) -> http::Response<Bytes> {
        let host = self.first_host_on().unwrap_or_default();
        self.handle_at(&host, request).await
    }

    /// Serves a request as `host` would. As on Proxmox, a caller that gives up stops nothing.
    pub async fn handle_at(&self, host: &str, request: http::Request<Bytes>) -> http::Response<Bytes> {
        let parsed = wire::parse(request, self.version());
        let route = routes::find(&parsed.method, &parsed.path).filter(|route| route.since <= self.version());
        let mut call = Call {
            at: self.state().elapsed(),
            host: host.into(),
            method: parsed.method.clone(),
            path: parsed.path.clone(),
            route: route.map(|route| route.path),
            params: parsed.params.clone(),
            token: parsed.credentials.as_ref().map(|(id, _)| id.clone()),
            ..Call::default()
        };
        self.0.calls.lock().record(&mut call);
        let fault = self.0.faults.decide(&call);

        let result = self.answer(host, parsed, route, fault).await;
        // Even when nothing takes time, a call lets the caller's other tasks run.
        tokio::task::yield_now().await;
        let response = wire::respond(result, self.version());
        self.0.calls.lock().answered(call.seq, response.status().as_u16());
        tracing::debug!(method = call.method, path = call.path, status = response.status().as_u16());
        response
    }

    /// Whether the simulator has a route for this call. The path is below `/api2/json`.
    pub fn serves(method: &str, path: &str) -> bool {
        routes::find(method, path).is_some()
    }

    pub(crate) fn first_host_on(&self) -> Option<String> {
        self.state().hosts.values().find(|host| host.is_on()).map(|host| host.spec.name.clone())
    }

    async fn answer(
        &self,
        host: &str,
        parsed: Parsed,
        route: Option<&'static Route>,
        fault: Option<Fault>,
    ) -> ApiResult<Value> {
        let delay = match &fault {
            Some(Fault::Refuse { status, message }) => {
                let layer = if matches!(status, 401 | 595..=599) { Layer::Front } else { Layer::Handler };
                return Err(ApiError::new(layer, *status, message));
            }
            Some(Fault::ProxyPage { status, forwarded: false }) => {
                return Err(ApiError::of_proxy(*status, None));
            }
            Some(Fault::RateLimit(wait)) => return Err(ApiError::of_proxy(429, Some(wait.as_secs()))),
            Some(Fault::Delay(delay) | Fault::ActLate(delay)) => *delay,
            _ => Duration::ZERO,
        };
        let (sim, host, task_fault) = (self.clone(), host.to_owned(), fault.clone());
        let work = detach(async move {
            pass(delay + sim.timings().request).await;
            sim.serve_call(host, parsed, route, task_fault).await
        });
        if matches!(fault, Some(Fault::ActLate(_))) {
            return Err(ApiError::timed_out());
        }
        match (tokio::time::timeout(FORWARDING_TIMEOUT, work).await, fault) {
            (_, Some(Fault::ProxyPage { status, .. })) => Err(ApiError::of_proxy(status, None)),
            (Err(_), _) | (_, Some(Fault::LoseReply)) => Err(ApiError::timed_out()),
            (Ok(result), _) => result,
        }
    }

    async fn serve_call(
        self,
        receiver: String,
        parsed: Parsed,
        route: Option<&'static Route>,
        fault: Option<Fault>,
    ) -> ApiResult<Value> {
        // `change`, so that the guests of VMs which ran from the start are powered on by the first call.
        if !self.change(|state| state.host(&receiver).is_ok_and(|host| host.is_on())) {
            return Err(ApiError::no_route_to_host());
        }
        let token = match self.authenticate(&parsed) {
            Ok(token) => token,
            Err(text) => return Err(self.refuse_slowly(401, text).await),
        };
        let Parsed { method, path, mut params, upload, refusal, .. } = parsed;
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        let Some(route) = route else {
            return Err(ApiError::new(
                Layer::Handler,
                501,
                format!("Method '{method} {path}' not implemented"),
            ));
        };
        params.extend(route.path_parameters(&path));
        let request = Request { sim: self.clone(), token, receiver, params, upload, fault };

        let allowed = route.needs.check(&request, &self.state());
        match allowed {
            Err(denied) if route.is_upload() => return Err(self.refuse_slowly(403, &denied.message).await),
            allowed => allowed?,
        }
        let host = if route.is_forwarded { request.host() } else { &request.receiver };
        let workers = self.state().resolve(host)?.workers.clone();
        if !self.state().reaches(&request.receiver, host) {
            return Err(ApiError::no_route_to_host());
        }
        let _worker = if route.protected { workers.acquire().await.ok() } else { None };

        params::verify(&route.params, &request.params, self.version())?;
        if request.flag("skiplock") {
            return Err(ApiError::parameter("skiplock", "Only root may use this option."));
        }
        let data = match route.handler {
            Handler::Now(handler) => self.change(|state| handler(&request, state))?,
            Handler::Slow(handler) => handler(request).await?,
            Handler::Paged(handler) => {
                let rows = handler(&request, &self.state())?;
                let total = Some(rows.len()).filter(|total| *total > 0);
                return Ok(without_nulls(json!({"total": total, "data": request.page(rows)})));
            }
        };
        Ok(Value::from_iter([("data", data)]))
    }

    /// The token's or the user's id, or the reason phrase of the refusal. A login is nobody's call.
    fn authenticate(&self, parsed: &Parsed) -> Result<String, &'static str> {
        if parsed.path == "/access/ticket" {
            return Ok(String::new());
        }
        let Some((id, secret)) = &parsed.credentials else { return login::holder(parsed, &self.state()) };
        let state = self.state();
        match state.tokens.get(id) {
            Some(token) if token.secret == *secret && state.accounts.is_enabled(id) => Ok(id.clone()),
            _ if matches!(state.version, Version::V8 | Version::V9) => Err("Authentication failed!"),
            Some(_) => Err("invalid token value!"),
            None => Err("no such token"),
        }
    }

    async fn refuse_slowly(&self, status: u16, text: &str) -> ApiError {
        pass(self.timings().auth_failure).await;
        ApiError::new(Layer::Front, status, text)
    }
}
