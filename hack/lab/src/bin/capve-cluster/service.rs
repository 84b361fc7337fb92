//! The proof that Nodes work together: a Pod on one reaches a Service on another, by name.

use anyhow::{Result, ensure};
use capve_lab::real::RealCluster;
use capve_lab::{Object, eventually};
use serde_json::{Value, json};

/// Starts a web server on the first of two Nodes, and a client on the second.
pub async fn create(cluster: &RealCluster<'_>, server: &Object, client: &Object) -> Result<()> {
    let serve = "mkdir -p /www && echo $NODE >/www/index.html && exec httpd -f -p 8080 -h /www";
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": "web" },
        "spec": { "selector": { "app": "web" }, "ports": [{ "port": 80, "targetPort": 8080 }] },
    });
    for object in [pod("web", server, serve), pod("client", client, "exec sleep 86400"), service] {
        cluster.create(&object).await?;
    }
    Ok(())
}

/// Waits until the client, entered through its kubelet, is answered from the server's Node.
pub async fn reach(cluster: &RealCluster<'_>, server: &Object) -> Result<()> {
    let fetch =
        ["exec", "client", "--", "wget", "-q", "-T", "3", "-O", "-", "http://web.default.svc.cluster.local"];
    let answer = eventually("the Service to answer", async || cluster.kubectl(&fetch).await).await?;
    ensure!(answer.trim() == server.name(), "the Service answered {answer:?}");
    cluster.lab.say("A Pod reaches a Service on another Node by name");
    Ok(())
}

fn pod(name: &str, node: &Object, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": { "app": name } },
        "spec": {
            "nodeName": node.name(),
            "terminationGracePeriodSeconds": 0,
            "containers": [{
                "name": name,
                "image": "registry.lab.test/busybox:lab",
                "command": ["sh", "-c", script],
                "env": [{ "name": "NODE", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } }],
            }],
        },
    })
}
