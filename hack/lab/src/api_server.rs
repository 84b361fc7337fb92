//! A real kube-apiserver, and the etcd that all of them share.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::KeyPair;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;

use crate::Kube;
use crate::pki::Authority;
use crate::process::Process;
use crate::sandbox::{command, ensure_isolated, free_port};

struct Etcd {
    url: String,
    _process: Process,
    _data: TempDir,
}

impl Etcd {
    async fn shared() -> Result<&'static Self> {
        static ETCD: OnceCell<Etcd> = OnceCell::const_new();
        ETCD.get_or_try_init(Self::start).await
    }

    async fn start() -> Result<Self> {
        let (data, port) = (TempDir::new()?, free_port());
        let url = format!("http://127.0.0.1:{port}");
        let process = Process::spawn(
            "etcd",
            command("etcd").arg("--data-dir").arg(data.path()).args([
                format!("--listen-client-urls={url}"),
                format!("--advertise-client-urls={url}"),
                format!("--listen-peer-urls=http://127.0.0.1:{}", free_port()),
            ]),
        )?;
        process.wait_until_serving(async || listening(port).await).await?;
        Ok(Self { url, _process: process, _data: data })
    }
}

pub(crate) async fn listening(port: u16) -> Result<()> {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    Ok(())
}

pub(crate) struct ApiServer {
    pub name: String,
    /// Port 6443 of a loopback address of its own, since templates take an endpoint's address but not its port.
    pub address: SocketAddr,
    pub authority: Authority,
    pub admin: Kube,
    pub process: Process,
    files: TempDir,
}

impl ApiServer {
    pub async fn start(role: &str, flags: &[&str]) -> Result<Self> {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        ensure_isolated()?;

        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let name = format!("{role}-{number}");
        let address = SocketAddr::from(([127, 1, number, 1], 6443));
        let authority = Authority::new(&name)?;
        let (serving, token_key) = (authority.server(&address.ip().to_string())?, KeyPair::generate()?);
        let admin = kubeconfig(&authority, address, admin_user(&authority)?);

        let files = TempDir::new()?;
        fs::write(files.path().join("admin.kubeconfig"), &admin)?;
        let mut server = command("kube-apiserver");
        for (flag, pem) in [
            ("client-ca-file", authority.identity().certificate),
            ("tls-cert-file", serving.certificate),
            ("tls-private-key-file", serving.key),
            ("service-account-key-file", token_key.public_key_pem()),
            ("service-account-signing-key-file", token_key.serialize_pem()),
        ] {
            let path = files.path().join(flag);
            fs::write(&path, pem)?;
            server.arg(format!("--{flag}")).arg(path);
        }
        server.args(flags).args([
            &format!("--etcd-servers={}", Etcd::shared().await?.url),
            &format!("--etcd-prefix=/{name}"),
            &format!("--bind-address={}", address.ip()),
            &format!("--advertise-address={}", address.ip()),
            &format!("--secure-port={}", address.port()),
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--enable-priority-and-fairness=false",
        ]);

        let process = Process::spawn(&format!("{name}-apiserver"), &mut server)?;
        let admin = Kube::connect(&admin).await?;
        process.wait_until_serving(async || admin.ready().await).await?;
        Ok(Self { name, address, authority, admin, process, files })
    }

    pub fn admin_kubeconfig_file(&self) -> PathBuf {
        self.files.path().join("admin.kubeconfig")
    }

    /// The admin's kubeconfig for reaching this server through `address`.
    pub fn admin_kubeconfig(&self, address: SocketAddr) -> Result<String> {
        Ok(kubeconfig(&self.authority, address, admin_user(&self.authority)?))
    }

    pub fn token_kubeconfig(&self, token: &str) -> String {
        kubeconfig(&self.authority, self.address, json!({ "token": token }))
    }
}

fn admin_user(authority: &Authority) -> Result<Value> {
    let admin = authority.admin()?;
    Ok(json!({
        "client-certificate-data": BASE64_STANDARD.encode(admin.certificate),
        "client-key-data": BASE64_STANDARD.encode(admin.key),
    }))
}

fn kubeconfig(authority: &Authority, address: SocketAddr, user: Value) -> String {
    let cluster = json!({
        "server": format!("https://{address}"),
        "certificate-authority-data": BASE64_STANDARD.encode(authority.identity().certificate),
    });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "lab", "cluster": cluster }],
        "users": [{ "name": "lab", "user": user }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        "current-context": "lab",
    });
    format!("{config:#}\n")
}
