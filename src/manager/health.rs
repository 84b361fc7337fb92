//! `/healthz` and `/readyz`. Neither depends on Proxmox: an outage there is no reason to restart us.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;

#[derive(Clone, Default)]
pub struct Health {
    ready: Arc<AtomicBool>,
}

impl Health {
    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Relaxed);
    }

    pub fn router(&self) -> Router {
        let ready = self.ready.clone();
        let readiness = move || async move {
            if ready.load(Relaxed) {
                (StatusCode::OK, "ok\n")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
            }
        };
        Router::new().route("/healthz", get(|| async { "ok\n" })).route("/readyz", get(readiness))
    }
}

/// Binds now, so that a taken port is an error at start, and serves in the background.
pub async fn serve(address: SocketAddr, router: Router) -> io::Result<()> {
    tokio::spawn(axum::serve(TcpListener::bind(address).await?, router).into_future());
    Ok(())
}
