//! The guest's side of the QEMU guest agent's protocol, for guests that are not real.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

const QUERIES: &str = "guest-ping guest-info guest-get-osinfo guest-get-fsinfo guest-get-host-name \
    guest-network-get-interfaces";
/// RHEL and its relatives block these.
const BLOCKABLE: &str = "guest-exec guest-exec-status guest-file-open guest-file-read guest-file-seek \
    guest-file-write guest-file-close";

/// Every guest has these directories, and a file can be written anywhere below them.
const DIRECTORIES: [&str; 9] = ["/etc", "/home", "/opt", "/root", "/run", "/srv", "/tmp", "/usr", "/var"];

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
pub struct ExecResult {
    #[serde(rename = "exit")]
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A guest at one moment, as its agent sees it. An `Err` is the `error` member of the agent's reply.
pub(super) trait System {
    fn is_blocked(&self) -> bool;
    fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Value>;
    fn write(&self, path: &str, content: Vec<u8>);
    /// `None` if there is no such program.
    fn exec(&self, command: Vec<String>, input: Vec<u8>) -> Result<Option<ExecResult>, Value>;
    /// The answer to a command without arguments, where the usual one will not do.
    fn query(&self, command: &str) -> Option<Value>;
}

struct OpenFile {
    /// Set if it is open for writing.
    destination: Option<String>,
    is_directory: bool,
    content: Vec<u8>,
    position: usize,
}

/// What the agent remembers between requests. A reboot clears it.
#[derive(Default)]
pub(super) struct Qga(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    files: BTreeMap<u64, OpenFile>,
    processes: BTreeMap<u64, ExecResult>,
    last_id: u64,
}

impl Memory {
    fn next_id(&mut self) -> u64 {
        self.last_id = self.last_id.max(999) + 1;
        self.last_id
    }
}

fn error(description: String) -> Value {
    json!({"class": "GenericError", "desc": description})
}

fn bytes_of(base64: &Value) -> Result<Vec<u8>, Value> {
    let decoded = BASE64_STANDARD.decode(base64.as_str().unwrap_or_default());
    decoded.map_err(|_| error("Base64 data contains invalid characters".into()))
}

impl Qga {
    pub fn restart(&self) {
        *self.0.lock() = Memory::default();
    }

    pub fn answer(&self, system: &dyn System, request: &Value) -> Value {
        let (member, value) = match self.execute(
            system,
            request["execute"].as_str().unwrap_or_default(),
            &request["arguments"],
        ) {
            Ok(value) => ("return", value),
            Err(error) => ("error", error),
        };
        Value::from_iter([(member, value)])
    }

    fn execute(&self, system: &dyn System, command: &str, arguments: &Value) -> Result<Value, Value> {
        let not_found = |description: String| json!({"class": "CommandNotFound", "desc": description});
        if system.is_blocked() && BLOCKABLE.split(' ').any(|blocked| blocked == command) {
            return Err(not_found(format!(
                "Command {command} has been disabled: the command is not allowed"
            )));
        }
        match command {
            "guest-ping" => Ok(json!({})),
            "guest-file-open" => self.open(system, arguments),
            "guest-file-read" | "guest-file-seek" | "guest-file-write" | "guest-file-close" => {
                self.use_file(system, command, arguments)
            }
            "guest-exec" => self.exec(system, arguments),
            "guest-exec-status" => self.exec_status(arguments),
            _ => (system.query(command).or_else(|| usual_answer(command, system.is_blocked())))
                .ok_or_else(|| not_found(format!("The command {command} has not been found"))),
        }
    }

    fn open(&self, system: &dyn System, arguments: &Value) -> Result<Value, Value> {
        let path = arguments["path"].as_str().unwrap_or_default();
        let mode = arguments["mode"].as_str().unwrap_or("r");
        let (writing, is_directory) = (mode.starts_with('w'), DIRECTORIES.contains(&path));
        let missing =
            || error(format!("failed to open file '{path}' (mode: '{mode}'): No such file or directory"));
        let has_parent =
            path.rfind('/') == Some(0) || DIRECTORIES.iter().any(|top| path.starts_with(&format!("{top}/")));
        let content = match writing {
            true if !has_parent => return Err(missing()),
            false if !is_directory => system.read(path)?.ok_or_else(missing)?,
            _ => Vec::new(),
        };
        let mut memory = self.0.lock();
        let handle = memory.next_id();
        memory.files.insert(
            handle,
            OpenFile { destination: writing.then(|| path.into()), is_directory, content, position: 0 },
        );
        Ok(handle.into())
    }

    fn use_file(&self, system: &dyn System, command: &str, arguments: &Value) -> Result<Value, Value> {
        let handle = arguments["handle"].as_u64().unwrap_or_default();
        let size = |name: &str| arguments[name].as_u64().and_then(|n| usize::try_from(n).ok());
        let mut memory = self.0.lock();
        let file = memory
            .files
            .get_mut(&handle)
            .ok_or_else(|| error(format!("handle '{handle}' has not been found")))?;
        match command {
            "guest-file-read" if file.is_directory => {
                Err(error("failed to read file: Is a directory".into()))
            }
            "guest-file-read" => {
                let (rest, wanted) =
                    (file.content.get(file.position..).unwrap_or_default(), size("count").unwrap_or(4096));
                let chunk = &rest[..wanted.min(rest.len())];
                file.position += chunk.len();
                Ok(
                    json!({"count": chunk.len(), "buf-b64": BASE64_STANDARD.encode(chunk), "eof": chunk.len() < wanted}),
                )
            }
            "guest-file-seek" => {
                file.position = size("offset").unwrap_or(0);
                Ok(json!({"position": file.position, "eof": false}))
            }
            "guest-file-write" => {
                let bytes = bytes_of(&arguments["buf-b64"])?;
                file.content.extend(&bytes);
                Ok(json!({"count": bytes.len(), "eof": false}))
            }
            _ => {
                let closed = memory.files.remove(&handle);
                drop(memory);
                if let Some(OpenFile { destination: Some(path), content, .. }) = closed {
                    system.write(&path, content);
                }
                Ok(json!({}))
            }
        }
    }

    fn exec(&self, system: &dyn System, arguments: &Value) -> Result<Value, Value> {
        let path = arguments["path"].as_str().unwrap_or_default();
        let rest = arguments["arg"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let command = std::iter::once(path).chain(rest).map(String::from).collect();
        let missing =
            || error(format!("Failed to execute child process “{path}” (No such file or directory)"));
        let result = system.exec(command, bytes_of(&arguments["input-data"])?)?.ok_or_else(missing)?;
        let mut memory = self.0.lock();
        let pid = memory.next_id();
        memory.processes.insert(pid, result);
        Ok(json!({"pid": pid}))
    }

    /// A result can be read once.
    fn exec_status(&self, arguments: &Value) -> Result<Value, Value> {
        let result = self.0.lock().processes.remove(&arguments["pid"].as_u64().unwrap_or_default());
        let ExecResult { exit_code, stdout, stderr } =
            result.ok_or_else(|| error("PID ld does not exist".into()))?;
        let mut status = json!({"exited": true, "exitcode": exit_code});
        for (stream, text) in [("out", stdout), ("err", stderr)] {
            if !text.is_empty() {
                status[format!("{stream}-data")] = BASE64_STANDARD.encode(text).into();
                status[format!("{stream}-truncated")] = false.into();
            }
        }
        Ok(status)
    }
}

fn usual_answer(command: &str, blocked: bool) -> Option<Value> {
    Some(match command {
        "guest-info" => {
            let commands = QUERIES
                .split(' ')
                .map(|name| (name, true))
                .chain(BLOCKABLE.split(' ').map(|name| (name, !blocked)));
            let rows = commands
                .map(|(name, enabled)| json!({"name": name, "enabled": enabled, "success-response": true}));
            json!({"version": "10.0.13", "supported_commands": Vec::from_iter(rows)})
        }
        "guest-get-osinfo" => json!({
            "id": "debian",
            "name": "Debian GNU/Linux",
            "pretty-name": "Debian GNU/Linux 13 (trixie)",
            "version": "13 (trixie)",
            "version-id": "13",
            "kernel-release": "6.12.0-cloud-amd64",
            "machine": "x86_64",
        }),
        "guest-get-fsinfo" => json!([{
            "name": "sda1",
            "mountpoint": "/",
            "type": "ext4",
            "total-bytes": 10_u64 << 30,
            "used-bytes": 2_u64 << 30,
            "disk": [],
        }]),
        _ => return None,
    })
}
