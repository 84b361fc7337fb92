//! The load balancer's own data and commands in a real guest: `make test-guest`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use capve::load_balancer::{Command, Config, Reply};
use capve::seed::{Identity, Interface, Network, Seed};
use capve_lab::{Image, QemuGuest, eventually};
use pve_sim::{Boot, Guest};

const MAC: &str = "bc:24:11:00:00:01";

fn boot(config: &Config) -> Result<Boot> {
    let instance_id = uuid::Uuid::from_u128(1);
    let identity = Identity {
        instance_id,
        hostname: "lb".into(),
        provider_id: format!("proxmox://{instance_id}"),
        kubernetes_version: None,
        region: None,
        zone: "pve1".into(),
        failure_domain: None,
    };
    let addresses = vec!["192.0.2.10/24".parse()?];
    let interfaces =
        vec![Interface { name: "eth0".into(), mac: MAC.into(), addresses, ..Interface::default() }];
    let seed = Seed { identity, network: Network { interfaces, vrfs: Vec::new() }, install_agent: true };
    let iso = seed.iso(config.cloud_config().as_bytes())?;
    Ok(Boot {
        vmid: 100,
        incarnation: 1,
        cloned_from: None,
        number: 1,
        unix_time: Default::default(),
        name: seed.identity.hostname,
        host: seed.identity.zone,
        uuid: instance_id.to_string(),
        macs: vec![MAC.into()],
        config: Default::default(),
        seed: Some(pve_sim::Seed::read(iso.into()).context("the seed is no ISO")?),
    })
}

async fn run(guest: &QemuGuest, Command { argv, input }: Command) -> Result<Reply> {
    let exited = guest.exec(&argv, input.as_deref()).await?;
    Ok(Reply::read(exited.code, &exited.stdout, &exited.stderr))
}

fn serves(reply: Reply, config: &Config) -> Result<()> {
    ensure!(matches!(&reply, Reply::Serving { digest, .. } if digest == config.digest()), "{reply:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "boots a real guest: make test-guest"]
async fn a_stock_image_becomes_a_load_balancer_and_follows_its_backends() -> Result<()> {
    let endpoint: SocketAddr = "192.0.2.10:443".parse()?;
    let config = |backends: &[IpAddr]| Config::new(endpoint, 6443, &[9345], backends);
    let guest = QemuGuest::new(Image::debian()?.stock())?;
    let empty = config(&[])?;
    guest.power_on(&boot(&empty)?);

    guest.shell("until [ -e /run/cloud-init/result.json ]; do sleep 1; done").await?;
    guest
        .shell("cat /var/log/cloud-init-output.log; test -e /run/cluster-api/bootstrap-success.complete")
        .await?;
    serves(run(&guest, Command::probe()).await?, &empty)?;

    // Backends on the guest's own loopback, each serving a page with its address.
    for backend in ["127.0.0.2", "127.0.0.3"] {
        let serve = format!("python3 -m http.server --bind {backend} --directory /tmp/{backend} 9345");
        guest
            .shell(&format!(
                "mkdir /tmp/{backend}; echo {backend} >/tmp/{backend}/index.html; systemd-run {serve}"
            ))
            .await?;
    }
    for backend in ["127.0.0.2", "127.0.0.3"] {
        let changed = config(&[backend.parse()?])?;
        serves(run(&guest, Command::apply(&changed)).await?, &changed)?;
        eventually(&format!("traffic to reach {backend}"), async || {
            let page = guest.shell(&format!("curl -fsS http://{}:9345", endpoint.ip())).await?;
            ensure!(page.trim() == backend, "it reaches {page}");
            Ok(())
        })
        .await?;
    }

    let last = config(&["127.0.0.3".parse()?])?;
    guest.shell("systemctl stop capve-haproxy").await?;
    assert!(matches!(run(&guest, Command::probe()).await?, Reply::NotServing(_)));
    guest.shell("systemctl is-enabled capve-haproxy; systemctl start capve-haproxy").await?;
    eventually("the last config to be served again", async || {
        serves(run(&guest, Command::probe()).await?, &last)
    })
    .await
}

#[test]
fn load_balancer_that_fails_its_check_is_kept_while_its_port_accepts_connections() {
    capve_lab::scenario().run(async |lab| {
        // The lab's API server listens at the endpoint, as HAProxy would.
        let template = lab.template("c").flavor("load-balancer").variable("IP_PREFIX", 24);
        let template = template.variable("GATEWAY", "127.1.0.254").variable("DNS_SERVERS", "[127.1.0.254]");
        template.generate().await?.create().await?;
        lab.wait_running(1).await?;

        lab.pve.balancers.break_down(lab.vm_of(&lab.get("PveMachine", "c-lb").await?)?.vmid);
        lab.wait("PveCluster", "c", "to say that it is kept", |cluster| {
            let mut conditions = cluster.items("/status/conditions").iter();
            conditions.any(|condition| condition["reason"] == "LoadBalancerUnmanageable")
        })
        .await
        .map(drop)
    });
}
