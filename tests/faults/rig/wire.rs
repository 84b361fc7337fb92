//! The manager's connections to Kubernetes and Proxmox, and what can go wrong on either.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use capve::proxmox::{SendError, Transport};
use futures::{FutureExt, future::BoxFuture};
use http::{Method, Request, Response};
use kube::client::Body;
use tokio::time::{Instant, sleep};

use super::{Rig, api, secs};

/// How long a manager that has crashed stays away.
const RESTART: Duration = secs(2);
const KUBERNETES_LATENCY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Kubernetes,
    Proxmox,
}

/// A request of the manager's.
#[derive(Clone, Debug, PartialEq)]
pub struct Sent {
    pub side: Side,
    pub host: String,
    pub method: Method,
    /// For Proxmox, without `/api2/json`.
    pub path: String,
}

impl Sent {
    /// Events do not count: nothing depends on them.
    pub fn is_write(&self) -> bool {
        self.method != Method::GET
            && !self.path.ends_with("/agent/ping")
            && !self.path.contains("/events.k8s.io/")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// The request takes effect, and the manager dies before it hears of that.
    Crash,
    /// The request takes effect, and the connection breaks.
    LoseReply,
    /// The connection breaks, and the request takes effect later.
    ActLate(Duration),
    /// The request is slow to arrive, and arrives even if the manager has given up.
    Delay(Duration),
    Unreachable,
    /// It is refused with a 403, as Kubernetes' RBAC or an admission policy does.
    Forbidden,
    /// From this request on, for so long, watches tell nothing and Proxmox's inventory stands still.
    Stale(Duration),
}

pub type Interceptor = Box<dyn FnMut(&Sent) -> Option<Mishap> + Send>;

/// The connections of one run of the manager.
#[derive(Clone)]
pub struct Wire {
    rig: Rig,
    is_cut: Arc<AtomicBool>,
}

impl Wire {
    pub fn new(rig: Rig) -> Self {
        Self { rig, is_cut: Arc::default() }
    }

    /// Nothing more goes out, whatever of the manager is still running.
    pub fn cut(&self) {
        self.is_cut.store(true, Relaxed);
    }

    pub fn kubernetes(&self) -> kube::Client {
        let wire = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let wire = wire.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect_bytes().await.unwrap());
                wire.carry(Side::Kubernetes, request).await.map(|response| response.map(Body::from))
            }
        });
        kube::Client::new(service, "default")
    }

    async fn carry(&self, side: Side, request: Request<Bytes>) -> Result<Response<Bytes>, SendError> {
        if self.is_cut.load(Relaxed) {
            return pending().await;
        }
        let (rig, path) = (&self.rig, request.uri().path().trim_start_matches("/api2/json").to_owned());
        let host = request.uri().host().unwrap_or_default().to_owned();
        let sent = Sent { side, host, method: request.method().clone(), path };
        let mishap = rig.interceptors.lock().iter_mut().find_map(|intercept| intercept(&sent));
        if let Some(mishap) = mishap {
            rig.note(format!("{mishap:?} at {} {}", sent.method, sent.path));
        }
        let lost = || Err(SendError::Lost("connection reset by peer".into()));
        let arrival = arrive(rig.clone(), sent, request);
        match mishap {
            None => Ok(arrival.await),
            Some(Mishap::Crash) => {
                arrival.await;
                rig.crash_for(RESTART);
                pending().await
            }
            Some(Mishap::LoseReply) => {
                arrival.await;
                lost()
            }
            Some(Mishap::ActLate(delay)) => {
                tokio::spawn(sleep(delay).then(|()| arrival));
                lost()
            }
            Some(Mishap::Delay(delay)) => Ok(tokio::spawn(sleep(delay).then(|()| arrival)).await.unwrap()),
            Some(Mishap::Unreachable) => Err(SendError::NotSent("connection refused".into())),
            Some(Mishap::Forbidden) => Ok(api::failure(403, "Forbidden")),
            Some(Mishap::Stale(time)) => {
                rig.staleness.lock().until = Instant::now() + time;
                Ok(arrival.await)
            }
        }
    }
}

impl Transport for Wire {
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, SendError>> {
        self.carry(Side::Proxmox, request).boxed()
    }
}

/// How far behind the truth the manager's view is.
pub struct Staleness {
    /// Of every watch.
    pub lag: Duration,
    pub until: Instant,
    inventory: Option<Response<Bytes>>,
}

impl Default for Staleness {
    fn default() -> Self {
        Self { lag: Duration::from_millis(5), until: Instant::now(), inventory: None }
    }
}

fn arrive(rig: Rig, sent: Sent, request: Request<Bytes>) -> impl Future<Output = Response<Bytes>> {
    let under_way = rig.activity.clone();
    // Asking a load balancer how it does takes a POST, and changes nothing.
    let is_probe =
        sent.path.ends_with("/agent/exec") && !String::from_utf8_lossy(request.body()).contains("apply");
    if sent.is_write() && sent.path.contains("/agent/") {
        rig.referee.lock().see_departure(&rig.sim, &sent);
    }
    async move {
        let response = match sent.side {
            Side::Kubernetes => {
                sleep(KUBERNETES_LATENCY).await;
                api::serve(&rig, &request)
            }
            Side::Proxmox if sent.path == "/cluster/resources" => inventory(&rig, request).await,
            Side::Proxmox if sent.is_write() => {
                rig.referee.lock().see_request(&rig.sim, &sent, request.body());
                // It is under way until Proxmox has dealt with it, even if the manager dies first.
                let (rig, under_way) = (rig.clone(), under_way.clone());
                tokio::spawn(async move { (serve(&rig, request).await, under_way).0 }).await.unwrap()
            }
            Side::Proxmox => serve(&rig, request).await,
        };
        if sent.is_write() && !is_probe {
            rig.note_write(&sent, response.status());
        }
        drop(under_way);
        response
    }
}

/// The URL `https://pve2.hosts.test` leads to pve2, and any other to the first host that is on.
async fn serve(rig: &Rig, request: Request<Bytes>) -> Response<Bytes> {
    match request.uri().host().and_then(|name| name.strip_suffix(".hosts.test")).map(str::to_owned) {
        Some(host) => rig.sim.handle_at(&host, request).await,
        None => rig.sim.handle(request).await,
    }
}

async fn inventory(rig: &Rig, request: Request<Bytes>) -> Response<Bytes> {
    let fresh = serve(rig, request).await;
    let mut staleness = rig.staleness.lock();
    match &staleness.inventory {
        _ if !fresh.status().is_success() => fresh,
        Some(old) if Instant::now() < staleness.until => old.clone(),
        _ => staleness.inventory.insert(fresh).clone(),
    }
}
