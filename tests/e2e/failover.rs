//! The API server's address moves to another machine, and nothing resets the connections to the old one.

use std::{fs, future::pending, net::SocketAddr, os::unix::fs::PermissionsExt, sync::Arc};

use anyhow::Result;
use capve_lab::{command, scenario};
use tempfile::TempDir;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::Notify,
};

use crate::support::{cluster, ready_machine};

/// Forwards to `server`. At each `failover` the open connections go silent, and stay open.
async fn forward(listener: TcpListener, server: SocketAddr, failover: Arc<Notify>) -> Result<()> {
    loop {
        let (mut outside, mut inside) = (listener.accept().await?.0, TcpStream::connect(server).await?);
        let failover = failover.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = copy_bidirectional(&mut outside, &mut inside) => {}
                () = failover.notified() => pending().await,
            }
        });
    }
}

/// The lab waits four minutes, and Kubernetes' client would by itself take five to notice.
#[test]
fn controller_gets_over_connections_that_go_silent() {
    scenario().without_controller().run(async |lab| {
        let (listener, failover) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(Notify::new()));
        let (server, address) = (lab.plane.address(), listener.local_addr()?);
        tokio::spawn(forward(listener, server, failover.clone()));

        let folder = TempDir::new()?;
        let (wrapper, capve) = (folder.path().join("capve"), command("capve"));
        let capve = capve.get_program().display();
        let script =
            format!("#!/bin/sh\n/bin/sed -i s/{server}/{address}/ \"$KUBECONFIG\"\nexec '{capve}' \"$@\"\n");
        fs::write(&wrapper, script)?;
        fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755))?;
        lab.start_controller_from(&wrapper.to_string_lossy(), &[]).await?;
        cluster(lab).await?;

        assert!(Arc::strong_count(&failover) > 2, "the controller's connections go through the forwarder");
        failover.notify_waiters();
        ready_machine(lab, "m").await.map(drop)
    });
}
