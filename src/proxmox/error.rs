//! Proxmox's errors, classified here and nowhere else. Nearly all come as status 500 and a text.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::Response;
use hyper::ext::ReasonPhrase;
use serde::Deserialize;
use serde_json::Value;

use super::privileges::Advice;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Room for the command that mends a missing privilege.
const MAX_MESSAGE_BYTES: usize = 800;
const FOREIGN: &str = "a reply that is not Proxmox's, perhaps a reverse proxy's";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The two parts of a message that ends in a command.
    pub advice: Option<Box<Advice>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ErrorKind {
    /// No URL took the request, or a reverse proxy turned it away.
    Unreachable,
    /// The certificate did not verify.
    Untrusted,
    /// The request went out and no usable answer came: a write may have happened.
    Lost,
    /// Proxmox answered, but cannot reach the host that the request is for.
    HostUnreachable,
    Unauthorized,
    Forbidden,
    NoQuorum,
    /// A lock timed out, or the config changed meanwhile. The same call may work in a moment.
    Busy,
    /// The VM's config has a `lock` key.
    Locked,
    /// No such VM on this host. It may be on another.
    NotOnHost,
    VmidTaken,
    /// The file to download is there already.
    FileExists,
    NoSuchTask,
    /// A task's worker died, and cleaned nothing up.
    TaskDied,
    /// The guest agent is not configured, not running, or did not answer in time.
    AgentSilent,
    /// The guest agent runs, but this call is turned off in it.
    AgentBlocked,
    NoSuchFile,
    /// Any other error of the guest agent's own.
    AgentFailed,
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorBody {
    message: Option<String>,
    errors: BTreeMap<String, String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        let mut message = message.as_ref().trim().replace(char::is_control, " ");
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { kind, message, advice: None }
    }

    pub(super) fn advised(kind: ErrorKind, advice: Advice) -> Self {
        let error = Self::new(kind, advice.to_string());
        Self { advice: Some(Box::new(advice)), ..error }
    }

    /// From the text of a handler's, a task's or the guest agent's error.
    pub fn from_text(text: &str) -> Self {
        match classify(text) {
            ErrorKind::NoQuorum if !text.contains("quorum") => {
                Self::new(ErrorKind::NoQuorum, format!("no quorum: {text}"))
            }
            kind => Self::new(kind, text),
        }
    }

    pub(super) fn foreign(kind: ErrorKind, detail: &str) -> Self {
        Self::new(kind, format!("{FOREIGN} ({detail})"))
    }

    pub(super) fn from_response(response: &Response<Bytes>) -> Self {
        let (status, text) = (response.status(), response_text(response));
        match status.as_u16() {
            300..=399 => {
                Self::new(ErrorKind::Unreachable, format!("the URL redirects ({text}): give the final one"))
            }
            595 => Self::new(ErrorKind::HostUnreachable, text),
            // Proxmox's own forwarding gave up on a handler that may still run.
            596..=599 => Self::new(ErrorKind::Lost, text),
            // Another server's words say nothing of Proxmox. With 4xx it has turned the request away; with 5xx it may
            // have passed it on.
            _ if !is_of_proxmox(response) => {
                let kind = if status.is_client_error() { ErrorKind::Unreachable } else { ErrorKind::Lost };
                Self::foreign(kind, &format!("HTTP {status}"))
            }
            401 => Self::new(ErrorKind::Unauthorized, text),
            403 => Self::new(ErrorKind::Forbidden, text),
            _ => Self::from_text(&text),
        }
    }

    /// Whether something in front of Proxmox answered in its place.
    pub(crate) fn is_foreign(&self) -> bool {
        self.message.contains(FOREIGN)
    }

    /// The parameter whose value Proxmox does not take, if that is the error.
    pub(crate) fn refused_parameter(&self) -> Option<&str> {
        if self.message.contains("too old to run machine type") {
            return Some("machine");
        }
        if self.message.contains("snapshot '") && self.message.contains("' does not exist") {
            return Some("snapname");
        }
        let (_, details) = self.message.split_once("Parameter verification failed.")?;
        let (parameter, _) = details.split_once(':').filter(|_| self.kind == ErrorKind::Other)?;
        Some(parameter.trim())
    }

    /// The storage that the error says cannot be opened. It is empty where Proxmox gives only the driver's words.
    pub(crate) fn failed_storage(&self) -> Option<&str> {
        const SIGNS: [&str; 8] = [
            "is not online",
            "activate storage",
            "mount error",
            "no such volume group",
            "no such logical volume",
            "rbd error",
            "zfs error",
            "iscsi login failed",
        ];
        let name = self.message.split_once("storage '").and_then(|(_, rest)| rest.split('\'').next());
        SIGNS.iter().any(|sign| self.message.contains(sign)).then(|| name.unwrap_or_default())
    }

    /// Whether the datacenter's rules on tags forbid one that was sent.
    pub(crate) fn is_refused_tag(&self) -> bool {
        self.kind == ErrorKind::Forbidden && self.message.contains("modifying tag")
    }

    /// Whether Proxmox did its part, and it is the guest that is off, silent or refusing.
    pub fn is_of_guest(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind, AgentSilent | AgentBlocked | AgentFailed | NoSuchFile)
    }

    /// Whether the error is about reaching Proxmox at all, and says nothing of the thing asked for.
    pub fn is_outage(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind, Unreachable | Untrusted | Lost | HostUnreachable | Unauthorized | NoQuorum)
    }
}

/// Whether an error reply has one of Proxmox's forms: a handler's JSON, a 401 without a body, or a text of the HTTP
/// layer, which is in the reason phrase and from 8.3 on in the body too.
fn is_of_proxmox(response: &Response<Bytes>) -> bool {
    let (body, phrase) = (response.body().trim_ascii(), response.extensions().get::<ReasonPhrase>());
    let is_envelope = serde_json::from_slice::<Value>(body).is_ok_and(|json| json.get("data").is_some());
    let is_text = phrase.is_some_and(|phrase| body.is_empty() || body == phrase.as_bytes().trim_ascii());
    match response.status().as_u16() {
        401 => is_envelope || is_text || body.is_empty(),
        400 | 403 | 500 | 501 | 506 => is_envelope || is_text,
        _ => false,
    }
}

/// Old versions have the text only in the reason phrase, which in turn is lost if it is not ASCII.
fn response_text(response: &Response<Bytes>) -> String {
    let body = serde_json::from_slice::<ErrorBody>(response.body()).unwrap_or_default();
    let phrase = response.extensions().get::<ReasonPhrase>();
    let phrase = phrase.map(|phrase| String::from_utf8_lossy(phrase.as_bytes()).into_owned());
    let text = [body.message, phrase].into_iter().flatten().find(|text| !text.trim().is_empty());
    let text = text.unwrap_or_else(|| format!("HTTP {}", response.status()));
    let details = body.errors.iter().map(|(parameter, error)| format!(" {parameter}: {}", error.trim()));
    text.trim().to_owned() + &details.collect::<String>()
}

fn classify(text: &str) -> ErrorKind {
    use ErrorKind::*;
    // The guest's words must not pass for Proxmox's.
    if let Some(words) = text.strip_prefix("Agent error:") {
        let has = |parts: &[&str]| parts.iter().any(|part| words.contains(part));
        return if has(&["has been disabled", "has not been found", "is not allowed"]) {
            AgentBlocked
        } else if has(&["No such file or directory", "cannot find the file", "cannot find the path"]) {
            NoSuchFile
        } else {
            AgentFailed
        };
    }
    // Every part of a pattern must be there: "does not exist" alone is said of pools and volumes too.
    const PATTERNS: &[(&[&str], ErrorKind)] = &[
        (&["no quorum"], NoQuorum),
        // Without quorum the cluster's file system is read-only.
        (&["'/etc/pve/", "Permission denied"], NoQuorum),
        (&["hostname lookup", "failed"], HostUnreachable),
        (&["Permission check failed"], Forbidden),
        (&["Configuration file", ".conf' does not exist"], NotOnHost),
        (&["unable to find configuration file for VM"], NotOnHost),
        (&["VM is locked"], Locked),
        (&["config file already exists"], VmidTaken),
        (&["already exists on node"], VmidTaken),
        (&["vmid: ", "already exists"], VmidTaken),
        (&[".conf' failed: File exists"], VmidTaken),
        (&["refusing to override existing file"], FileExists),
        (&["can't lock file", "got timeout"], Busy),
        (&["got lock request timeout"], Busy),
        (&["file change by other user"], Busy),
        (&["file changed by other user"], Busy),
        (&["upid: no such task"], NoSuchTask),
        (&["unexpected status"], TaskDied),
        (&["QEMU guest agent is not running"], AgentSilent),
        (&["No QEMU guest agent configured"], AgentSilent),
        (&["command 'guest-", "failed"], AgentSilent),
        (&["VM ", " not running"], AgentSilent),
    ];
    let matching = PATTERNS.iter().find(|(parts, _)| parts.iter().all(|part| text.contains(part)));
    matching.map_or(Other, |(_, kind)| *kind)
}

#[cfg(test)]
mod tests {
    use super::{ErrorKind::*, *};

    fn response(status: u16, phrase: &'static str, body: &'static str) -> Error {
        let response =
            Response::builder().status(status).extension(ReasonPhrase::from_static(phrase.as_bytes()));
        Error::from_response(&response.body(Bytes::from(body)).unwrap())
    }

    #[test]
    fn texts_that_look_alike_are_told_apart() {
        for (text, kind) in [
            ("Configuration file 'nodes/pve1/qemu-server/100.conf' does not exist", NotOnHost),
            ("volume 'local:iso/a.iso' does not exist", Other),
            ("Agent error: PID ld does not exist", AgentFailed),
            ("Agent error: Configuration file 'a.conf' does not exist, no quorum", AgentFailed),
            ("Agent error: failed to open file '/a' (mode: 'r'): No such file or directory", NoSuchFile),
            (
                r"Agent error: failed to open file 'C:\a': The system cannot find the path specified.",
                NoSuchFile,
            ),
            ("Agent error: failed to open file '/a' (mode: 'r'): Permission denied", AgentFailed),
            ("Agent error: Command guest-file-open has been disabled", AgentBlocked),
            ("VM 100 qga command 'guest-file-open' failed - got timeout", AgentSilent),
            ("clone failed: cfs-lock 'storage-ceph' error: got lock request timeout", Busy),
            ("cfs-lock 'file-user_cfg' error: no quorum!", NoQuorum),
            ("checksum missmatch (file change by other user?)", Busy),
            ("detected modified configuration - file changed by other user? Try again.", Busy),
            (
                "unable to open file '/etc/pve/nodes/a/qemu-server/220.conf.tmp.1131' - Permission denied",
                NoQuorum,
            ),
            ("unable to open file '/mnt/pve/nas/a.iso' - Permission denied", Other),
            ("checksum mismatch: got 'a' != expect 'b'", Other),
            ("unable to create VM 100 - CT 100 already exists on node 'pve2'", VmidTaken),
        ] {
            assert_eq!(Error::from_text(text).kind, kind, "{text}");
        }
    }

    #[test]
    fn the_text_is_taken_from_the_body_or_else_the_reason_phrase() {
        assert_eq!(response(500, "", r#"{"data":null,"message":"VM is locked (backup)\n"}"#).kind, Locked);
        assert_eq!(response(500, "VM is locked (backup)", r#"{"data":null}"#).kind, Locked);
        assert_eq!(response(401, "", ""), Error::new(Unauthorized, "HTTP 401 Unauthorized"));
        let body = r#"{"data":null,"errors":{"vmid":"VM 100 already exists"}}"#;
        let refused = response(400, "Parameter verification failed.", body);
        assert_eq!(
            refused,
            Error::new(VmidTaken, "Parameter verification failed. vmid: VM 100 already exists")
        );
    }

    #[test]
    fn another_server_s_reply_is_never_taken_for_proxmox_s() {
        for (status, body, kind) in [
            (429, r#"{"data":null,"message":"VM is locked"}"#, Unreachable),
            (403, "<html>Access denied</html>", Unreachable),
            (403, "", Unreachable),
            (404, "404 page not found", Unreachable),
            (500, "<html>Internal Server Error</html>", Lost),
            (500, r#"{"message":"VM 100 not running"}"#, Lost),
            (500, "", Lost),
            (524, "", Lost),
        ] {
            let error = Error::from_response(&Response::builder().status(status).body(body.into()).unwrap());
            assert_eq!((error.kind, error.is_foreign()), (kind, true), "{status} {body}");
        }
        assert_eq!(response(501, "for data too large", "for data too large").kind, Other);
        assert_eq!(response(501, "for data too large", "").kind, Other);
    }

    #[test]
    fn a_forwarding_failure_leaves_a_write_in_doubt_unless_it_never_connected() {
        assert_eq!(response(595, "No route to host", "").kind, HostUnreachable);
        assert_eq!(response(596, "Connection timed out", "").kind, Lost);
        assert_eq!(response(504, "Gateway Timeout", "<html>").kind, Lost);
    }
}
