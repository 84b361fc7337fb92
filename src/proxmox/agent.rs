//! Calls to a VM's QEMU guest agent. What they return is the guest's word, and untrusted.

use std::net::IpAddr;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{Client, Error, ErrorKind, Request, Result, VmRef, limits::Lane, scalar};

#[derive(Clone, Debug, PartialEq)]
pub struct GuestInterface {
    pub name: String,
    pub mac: Option<String>,
    /// Each with its prefix length, where the guest gives one.
    pub addresses: Vec<(IpAddr, Option<u64>)>,
}

#[derive(Clone, PartialEq)]
pub struct FileContent {
    pub bytes: Vec<u8>,
    /// The file goes on past Proxmox's limit of 16 MiB.
    pub truncated: bool,
}

/// How a command in the guest ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Execution {
    /// `None` if a signal ended it.
    pub exit_code: Option<u64>,
    pub stdout: String,
    pub stderr: String,
}

impl Client {
    /// The guest's interfaces. This is how a guest is first reached, so unless it has been `heard`
    /// from, the call waits its turn among those that may block a worker.
    pub async fn guest_interfaces(&self, vm: &VmRef, heard: bool) -> Result<Vec<GuestInterface>> {
        let request = Request::get("/nodes/{node}/qemu/{vmid}/agent/network-get-interfaces").vm(vm);
        let reply: Value =
            self.call(request.lane(if heard { Lane::Agent } else { Lane::SilentAgent })).await?;
        // On this endpoint the guest's errors come with status 200.
        if let Some(error) = reply["result"]["error"]["desc"].as_str() {
            return Err(Error::from_text(&format!("Agent error: {error}")));
        }
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
        let address = |entry: Value| {
            // Windows appends the zone to link-local addresses.
            let ip = entry["ip-address"].as_str()?.split('%').next()?.parse().ok()?;
            Some((ip, scalar::number(&entry["prefix"]).ok()?))
        };
        let interface = |entry: Value| GuestInterface {
            name: entry["name"].as_str().unwrap_or_default().to_owned(),
            mac: entry["hardware-address"].as_str().map(str::to_ascii_lowercase),
            addresses: list(&entry["ip-addresses"]).filter_map(address).collect(),
        };
        Ok(list(&reply["result"]).map(interface).collect())
    }

    /// `None` only where the guest says that there is no such file.
    pub async fn read_file(&self, vm: &VmRef, path: &str) -> Result<Option<FileContent>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Reply {
            #[serde(deserialize_with = "scalar::text")]
            content: Option<String>,
            #[serde(deserialize_with = "scalar::flag")]
            truncated: bool,
        }
        let request = Request::get("/nodes/{node}/qemu/{vmid}/agent/file-read").vm(vm).param("file", path);
        match self.call::<Reply>(request.lane(Lane::Agent)).await {
            Ok(reply) => {
                Ok(Some(FileContent { bytes: guest_bytes(reply.content), truncated: reply.truncated }))
            }
            Err(error) if error.kind == ErrorKind::NoSuchFile => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `content` must be ASCII, and at most 60 KiB.
    pub async fn write_file(&self, vm: &VmRef, path: &str, content: &str) -> Result<()> {
        let request = Request::post("/nodes/{node}/qemu/{vmid}/agent/file-write").vm(vm).lane(Lane::Agent);
        self.call::<IgnoredAny>(request.param("file", path).param("content", content)).await.map(drop)
    }

    /// Starts `command`, with no shell, and gives its pid.
    pub async fn exec(&self, vm: &VmRef, command: &[&str], input: Option<&str>) -> Result<u64> {
        #[derive(Deserialize)]
        struct Reply {
            pid: u64,
        }
        let mut body = json!({"command": command});
        if let Some(input) = input {
            body["input-data"] = input.into();
        }
        let request = Request::post("/nodes/{node}/qemu/{vmid}/agent/exec").vm(vm).lane(Lane::Agent);
        Ok(self.call::<Reply>(request.body("application/json", body.to_string())).await?.pid)
    }

    /// `None` while the command runs. The guest gives the result only once.
    pub async fn exec_status(&self, vm: &VmRef, pid: u64) -> Result<Option<Execution>> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        struct Reply {
            #[serde(deserialize_with = "scalar::flag")]
            exited: bool,
            #[serde(deserialize_with = "scalar::number")]
            exitcode: Option<u64>,
            #[serde(deserialize_with = "scalar::text")]
            out_data: Option<String>,
            #[serde(deserialize_with = "scalar::text")]
            err_data: Option<String>,
        }
        let request = Request::get("/nodes/{node}/qemu/{vmid}/agent/exec-status").vm(vm).param("pid", pid);
        let reply: Reply = self.call(request.lane(Lane::Agent)).await?;
        let text = |data| String::from_utf8_lossy(&guest_bytes(data)).into_owned();
        Ok(reply.exited.then(|| Execution {
            exit_code: reply.exitcode,
            stdout: text(reply.out_data),
            stderr: text(reply.err_data),
        }))
    }
}

/// Proxmox sends each of the guest's bytes as one code point. Text with a higher one was decoded on the way.
fn guest_bytes(text: Option<String>) -> Vec<u8> {
    let text = text.unwrap_or_default();
    text.chars().map(u8::try_from).collect::<Result<_, _>>().unwrap_or_else(|_| text.into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_points_become_bytes_again() {
        assert_eq!(guest_bytes(Some("caf\u{c3}\u{a9}".into())), "café".as_bytes());
        assert_eq!(guest_bytes(Some("“quoted”".into())), "“quoted”".as_bytes());
    }
}
