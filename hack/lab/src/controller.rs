//! A running `capve run`.

use std::fs;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use tempfile::NamedTempFile;

use crate::process::Process;
use crate::sandbox::{command, free_port};
use crate::{Plane, eventually};

pub struct Controller {
    pub(crate) process: Process,
    health_port: u16,
    metrics_port: u16,
    stopped: AtomicBool,
    _kubeconfig: NamedTempFile,
}

impl Controller {
    pub(crate) async fn start(program: &str, name: &str, plane: &Plane, flags: &[String]) -> Result<Self> {
        let kubeconfig = NamedTempFile::new()?;
        fs::write(&kubeconfig, plane.provider_kubeconfig().await?)?;
        let (health_port, metrics_port) = (free_port(), free_port());
        let process = Process::spawn(
            name,
            command(program)
                .env("KUBECONFIG", kubeconfig.path())
                .envs(std::env::var("RUST_LOG").map(|filter| ("RUST_LOG", filter)))
                .arg("run")
                .arg(format!("--health-addr=127.0.0.1:{health_port}"))
                .arg(format!("--metrics-addr=127.0.0.1:{metrics_port}"))
                .args(flags),
        )?;
        process.wait_until_serving(async || get(health_port, "/readyz").await.map(drop)).await?;
        Ok(Self {
            process,
            health_port,
            metrics_port,
            stopped: AtomicBool::new(false),
            _kubeconfig: kubeconfig,
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Succeeds if `/healthz` and `/readyz` both do.
    pub async fn probe(&self) -> Result<()> {
        get(self.health_port, "/healthz").await?;
        get(self.health_port, "/readyz").await.map(drop)
    }

    pub async fn metrics(&self) -> Result<String> {
        get(self.metrics_port, "/metrics").await
    }

    /// Ends it as a power cut would.
    pub fn kill(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        self.process.kill();
    }

    /// Ends it as the kubelet would.
    pub async fn terminate(&self) -> Result<ExitStatus> {
        self.process.signal(Signal::SIGTERM)?;
        self.wait_exit().await
    }

    /// Waits for an end that the scenario expects.
    pub async fn wait_exit(&self) -> Result<ExitStatus> {
        self.stopped.store(true, Ordering::Relaxed);
        eventually("the controller to end", async || self.process.exit_status().context("it is running"))
            .await
    }

    /// Fails if it ended unasked, panicked, was refused by RBAC, or logged the token's secret.
    pub(crate) fn ensure_well_behaved(&self) -> Result<()> {
        if let Some(status) = self.process.exit_status() {
            ensure!(self.stopped.load(Ordering::Relaxed), "the controller ended by itself with {status}");
        }
        let alarming = ["panicked at", "is forbidden", pve_sim::TOKEN_SECRET];
        match self.log().lines().find(|line| alarming.iter().any(|text| line.contains(text))) {
            Some(line) => bail!("the controller logged: {line}"),
            None => Ok(()),
        }
    }
}

async fn get(port: u16, path: &str) -> Result<String> {
    // Any HTTP client would do, and this one is at hand.
    let client = kube::Client::try_from(kube::Config::new(format!("http://127.0.0.1:{port}").parse()?))?;
    Ok(client.request_text(http::Request::get(path).body(Vec::new())?).await?)
}
