//! `/metrics`.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};

use crate::{metrics::METRICS, proxmox::CallObserver};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn router() -> Router {
    let page = || async {
        let page = METRICS.encode().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        page.map(|page| ([(CONTENT_TYPE, OPEN_METRICS)], page))
    };
    Router::new().route("/metrics", get(page))
}

pub fn observer() -> CallObserver {
    Arc::new(|method, route, outcome, took| METRICS.called(method, route, outcome, took))
}
