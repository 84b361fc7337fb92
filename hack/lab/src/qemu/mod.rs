//! Real guests for the simulated Proxmox: QEMU boots the attached seed, and the real agent answers.

mod image;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::future::BoxFuture;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use pve_sim::{Boot, Guest};
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::image::Image;
use crate::agent::Agent;
use crate::eventually;
use crate::process::Process;

/// One VM. Its disk lasts from boot to boot, and its NICs are connected to nothing.
pub struct QemuGuest {
    image: Image,
    folder: TempDir,
    running: Mutex<Option<Running>>,
}

struct Running {
    qemu: Process,
    agent: Arc<Agent>,
}

/// How a command in the guest ended.
#[derive(Debug)]
pub struct Exited {
    pub code: i64,
    pub stdout: String,
    pub stderr: String,
}

impl QemuGuest {
    pub fn new(image: Image) -> Result<Arc<Self>> {
        let guest = Self { image, folder: TempDir::new()?, running: Mutex::default() };
        let mut create = Command::new("qemu-img");
        create.args(["create", "-q", "-f", "qcow2", "-F", "raw", "-b"]).arg(guest.image.disk());
        let status = create.arg(guest.path("disk.qcow2")).status().context("running qemu-img")?;
        ensure!(status.success(), "qemu-img ended with {status}");
        Ok(Arc::new(guest))
    }

    /// Runs a program through the agent, past Proxmox, once the agent is up.
    pub async fn exec(&self, argv: &[impl AsRef<str>], input: Option<&str>) -> Result<Exited> {
        eventually("the guest agent", async || self.call("guest-ping", json!({})).await).await?;
        let argv: Vec<&str> = argv.iter().map(AsRef::as_ref).collect();
        let (path, arguments) = argv.split_first().context("no program")?;
        let mut request = json!({ "path": path, "arg": arguments, "capture-output": true });
        if let Some(input) = input {
            request["input-data"] = STANDARD.encode(input).into();
        }
        let process = self.call("guest-exec", request).await?;
        let status = eventually(&format!("{path} to end"), async || {
            let status = self.call("guest-exec-status", process.clone()).await?;
            ensure!(status["exited"] == true, "it is still running");
            Ok(status)
        })
        .await?;
        let text = |key: &str| -> Result<String> {
            Ok(String::from_utf8_lossy(&STANDARD.decode(status[key].as_str().unwrap_or_default())?).into())
        };
        let code = status["exitcode"].as_i64().with_context(|| format!("{path} was killed: {status}"))?;
        Ok(Exited { code, stdout: text("out-data")?, stderr: text("err-data")? })
    }

    /// What a shell script prints. It must succeed.
    pub async fn shell(&self, script: &str) -> Result<String> {
        let exited = self.exec(&["/bin/sh", "-ec", script], None).await?;
        ensure!(exited.code == 0, "`{script}` failed: {exited:?}");
        Ok(exited.stdout)
    }

    async fn call(&self, command: &str, arguments: Value) -> Result<Value> {
        match self.agent(json!({ "execute": command, "arguments": arguments })).await {
            Some(mut reply) if reply.get("return").is_some() => Ok(reply["return"].take()),
            Some(reply) => bail!("{command}: {reply}"),
            None => {
                let console = self.running.lock().as_ref().map(|running| running.qemu.log_tail(20));
                bail!("{command}: no answer\n{}", console.as_deref().unwrap_or("the guest is off"))
            }
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A new process for each boot, with the console as its log.
    fn start(&self, boot: &Boot) -> Result<Running> {
        let mut qemu = self.image.qemu();
        qemu.current_dir(self.folder.path()).args(["-uuid", &boot.uuid, "-serial", "stdio"]);
        qemu.args(["-drive", "file=disk.qcow2,if=virtio,cache=unsafe", "-device", "virtio-rng-pci"]);
        if let Some(seed) = &boot.seed {
            fs::write(self.path("seed.iso"), &seed.iso)?;
            let bus = if seed.is_disk { "if=virtio" } else { "if=ide,media=cdrom" };
            qemu.args(["-drive", &format!("file=seed.iso,format=raw,{bus}")]);
        }
        for mac in &boot.macs {
            qemu.args(["-device", &format!("virtio-net-pci,mac={mac},romfile=")]);
        }
        qemu.args([
            "-device",
            "virtio-serial",
            "-chardev",
            "socket,id=agent,path=agent.sock,server=on,wait=off",
        ]);
        qemu.args(["-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"]);
        let name = format!("guest-{}-{}-boot-{}", boot.name, boot.vmid, boot.number);
        let agent = Arc::new(Agent::at(&self.path("agent.sock")));
        Ok(Running { qemu: Process::spawn(&name, &mut qemu)?, agent })
    }
}

impl Guest for QemuGuest {
    fn power_on(&self, boot: &Boot) {
        self.power_off();
        match self.start(boot) {
            Ok(running) => *self.running.lock() = Some(running),
            Err(error) => eprintln!("VM {} did not start: {error:#}", boot.vmid),
        }
    }

    /// Pulls the plug. On SIGTERM the guest gets no warning, but QEMU writes out its own disk tables.
    fn power_off(&self) {
        if let Some(Running { qemu, .. }) = self.running.lock().take() {
            let _ = qemu.signal(Signal::SIGTERM);
            while qemu.exit_status().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }

    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>> {
        let agent = self.running.lock().as_ref().map(|running| running.agent.clone());
        Box::pin(async move { agent?.call(request).await })
    }
}
