//! Demos that stay up after their command has returned.
//!
//! The lab runs in a network of its own, so a demo starts a copy of itself in there. That copy's standard input
//! is a socket that listens out here, through which the user's kubectl gets in.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpStream;

use crate::repository;

/// The last line of a demo that stays up.
const LEFT_UP: &str = "Take it down with: make demo-down";
const DEMOS: [&str; 2] = ["demo", "demo-cluster"];

/// Runs the isolated copy and relays its output, so that it holds on to no terminal or pipe of the user's.
pub fn launch(mut isolated: Command) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut child = isolated
        .stdin(OwnedFd::from(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?))
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()
        .context("starting the lab")?;
    // The command still holds the pipe's other end.
    drop(isolated);
    for line in BufReader::new(reader).lines() {
        let line = line?;
        println!("{line}");
        if line == LEFT_UP {
            return Ok(());
        }
    }
    ensure!(child.wait()?.success(), "the demo failed");
    Ok(())
}

/// The way into the lab's network from outside.
pub struct Door {
    /// On the user's loopback.
    pub address: SocketAddr,
}

impl Door {
    /// Forwards the socket that [`launch`] made to `server`.
    pub fn to(server: SocketAddr) -> Result<Self> {
        let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        tokio::spawn(forward(tokio::net::TcpListener::from_std(listener)?, server));
        Ok(Self { address })
    }
}

pub(crate) async fn forward(listener: tokio::net::TcpListener, server: SocketAddr) {
    while let Ok((mut outside, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut inside = TcpStream::connect(server).await?;
            tokio::io::copy_bidirectional(&mut outside, &mut inside).await
        });
    }
}

/// A demo lives for as long as this file holds its kubeconfig.
fn kubeconfig_file(demo: &str) -> PathBuf {
    repository().join(format!("target/lab/{demo}.kubeconfig"))
}

/// Prints how to get in, with `example` as kubectl's arguments, and returns when the demo is taken down.
pub async fn stay_up(demo: &str, kubeconfig: &str, example: &str) -> Result<()> {
    let path = kubeconfig_file(demo);
    let mut file = fs::OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
    file.write_all(kubeconfig.as_bytes())?;
    if std::env::var_os("SUDO_UID").is_some() {
        fchown(&file, Some(repository().metadata()?.uid()), None)?;
    }

    println!("==> The lab stays up. Look around with:");
    println!("    export KUBECONFIG={}", path.display());
    println!("    .lab/kubernetes/bin/kubectl {example}");
    println!("{LEFT_UP}");
    while fs::read_to_string(&path).is_ok_and(|now| now == kubeconfig) {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

/// Takes down whichever demos are up.
pub fn take_down() -> Result<()> {
    let files: Vec<_> = DEMOS.into_iter().map(kubeconfig_file).filter(|file| file.exists()).collect();
    files.iter().try_for_each(fs::remove_file)?;
    println!("{}", if files.is_empty() { "No demo is up." } else { "The demo is going down." });
    Ok(())
}
