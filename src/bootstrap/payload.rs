//! What the bootstrap data leads us to expect of a guest, and what it tells us to keep secret.

use std::io::Read;
use std::sync::OnceLock;

use super::secrets::{self, Secrets};
use super::{Guest, redact};

/// Far above what fits in a Secret, even compressed.
pub const MAX_BYTES: usize = 8 << 20;
const SENTINEL_NAME: &str = "bootstrap-success.complete";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Anything that cloud-init reads: a cloud-config, a script or a MIME archive, perhaps as a jinja template.
    CloudInit,
    Ignition,
    Talos,
    /// For cloudbase-init.
    Windows,
    Unrecognized,
    /// We have not seen the data.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(super) enum Distribution {
    #[strum(to_string = "kubeadm")]
    Kubeadm,
    #[strum(to_string = "k3s")]
    K3s,
    #[strum(to_string = "RKE2")]
    Rke2,
    #[strum(to_string = "k0s")]
    K0s,
}

impl Distribution {
    /// By commands, units and paths. The bare name could be part of a hostname.
    pub fn mentioned_in(text: &str) -> Option<Self> {
        [
            (Self::Kubeadm, regex!(r#"kubeadm(\.exe)?["', ]+(init|join)|kubeadm\.k8s\.io/"#)),
            (
                Self::Rke2,
                regex!(r"rancher/rke2|rke2-(server|agent)\.service|start rke2-|INSTALL_RKE2|get\.rke2\.io"),
            ),
            (
                Self::K3s,
                regex!(r"rancher/k3s|k3s(-agent)?\.service|k3s (server|agent)|INSTALL_K3S|get\.k3s\.io"),
            ),
            (Self::K0s, regex!(r"/etc/k0s|k0s (install|start)|k0s(controller|worker)|get\.k0s\.sh|bin/k0s")),
        ]
        .into_iter()
        .find_map(|(distribution, pattern)| pattern.is_match(text).then_some(distribution))
    }
}

/// When the data writes Cluster API's sentinel file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sentinel {
    /// Before cloud-init finishes, or never.
    ByCommands,
    /// From a unit or a detached process, which may outlast cloud-init.
    InBackground,
    NotWritten,
    /// The data is unknown, or is fetched from elsewhere.
    Undetermined,
}

pub struct Payload {
    format: Format,
    text: String,
    /// The text, followed by whatever is encoded in it.
    unfolded: OnceLock<String>,
    secrets: OnceLock<Secrets>,
}

impl Payload {
    pub fn new(bytes: &[u8]) -> Self {
        let text = decode(&unzip(bytes).unwrap_or_default());
        Self::of(detect(&text), text)
    }

    pub fn unknown() -> Self {
        Self::of(Format::Unknown, String::new())
    }

    /// cloud-init's own copy of the data, for a VM that someone else made.
    pub async fn from_guest(guest: &impl Guest) -> Result<Self, super::GuestError> {
        Ok(match guest.read("/var/lib/cloud/instance/user-data.txt").await? {
            Some(bytes) if !bytes.trim_ascii().is_empty() => Self::new(&bytes),
            _ => Self::unknown(),
        })
    }

    fn of(format: Format, text: String) -> Self {
        Self { format, text, unfolded: OnceLock::new(), secrets: OnceLock::new() }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// Makes text from a guest fit to show: one line, no control characters, no secrets.
    pub fn redact(&self, text: &str) -> String {
        redact::redact(text, || self.secrets.get_or_init(|| Secrets::find(self.unfolded())))
    }

    pub(super) fn distribution(&self) -> Option<Distribution> {
        Distribution::mentioned_in(&self.text).or_else(|| Distribution::mentioned_in(self.unfolded()))
    }

    /// False for the roles that run no kubelet, or one that does not register.
    pub(crate) fn expects_node(&self) -> bool {
        let text = self.unfolded();
        match self.distribution() {
            Some(Distribution::K0s) => {
                let is_controller = regex!(r#"k0s["', ]+(install["', ]+)?controller"#).is_match(text);
                !is_controller || regex!(r#"(?m)--(enable-worker|single)(=true)?(["'\s\\]|$)"#).is_match(text)
            }
            Some(Distribution::K3s | Distribution::Rke2) => {
                !regex!(r#"(?m)^[^#\n]*(disable-agent"?: *"?true|--disable-agent(=true)?(["'\s]|$))"#)
                    .is_match(text)
            }
            Some(Distribution::Kubeadm) => true,
            None => !regex!(r"(?m)^[^#\n]*(etcdadm (init|join)|skipNodeRegistration: *true)").is_match(text),
        }
    }

    pub(super) fn sentinel(&self) -> Sentinel {
        let text = self.unfolded();
        let mut mentions =
            text.lines().filter(|line| line.contains(SENTINEL_NAME) && !line.trim_start().starts_with('#'));
        if mentions.clone().next().is_none() {
            let elsewhere = matches!(self.format, Format::Unknown | Format::Unrecognized)
                || regex!(r"(?m)^#include").is_match(text);
            return if elsewhere { Sentinel::Undetermined } else { Sentinel::NotWritten };
        }
        let detaches = regex!(r#"(?m)nohup |setsid |systemd-run |[^&]&["']? *$|[^&>]& "#);
        let starts_unit = regex!(r"ExecStart|--no-block|/etc/cron|crontab");
        // Where the line is in a file and not among the commands, anything in the data may be what runs it.
        let is_command = |line: &str| regex!("^ *- ").is_match(line);
        let waited_for = |line: &str| match is_command(line) {
            true => !detaches.is_match(line),
            false => !detaches.is_match(text) && !starts_unit.is_match(text),
        };
        if mentions.any(waited_for) { Sentinel::ByCommands } else { Sentinel::InBackground }
    }

    /// Data with no sentinel and no Kubernetes in it, for which cloud-init's word is all there is.
    pub(super) fn is_plain(&self) -> bool {
        self.sentinel() == Sentinel::NotWritten && self.distribution().is_none()
    }

    fn unfolded(&self) -> &str {
        self.unfolded.get_or_init(|| secrets::unfold(&self.text))
    }
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Payload").finish_non_exhaustive()
    }
}

/// The data without its gzip wrapping, if it has one. At most one byte more than [`MAX_BYTES`].
pub(super) fn unzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    let limit = MAX_BYTES as u64 + 1;
    match bytes {
        [0x1f, 0x8b, ..] => flate2::read::GzDecoder::new(bytes).take(limit).read_to_end(&mut plain)?,
        _ => bytes.take(limit).read_to_end(&mut plain)?,
    };
    Ok(plain)
}

/// Also reads a copy of the data that a Windows editor has saved.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub(super) fn detect(text: &str) -> Format {
    let start = text.trim_start();
    let head = start[..start.floor_char_boundary(4096)].to_lowercase();
    let headers =
        ["#cloud-config", "## template: jinja", "#!", "#include", "#cloud-boothook", "#part-handler"];
    if ["#ps1", "rem cmd", "<powershell>", "<script>"].iter().any(|header| head.starts_with(header)) {
        Format::Windows
    } else if headers.iter().any(|header| head.starts_with(header)) || head.contains("mime-version:") {
        // Only the data's own paths and commands count: a Linux node may write manifests for Windows ones.
        let windows = regex!(
            r#"(?mx) ^[\ -]{2,5}path:\ *["']?[Cc]:[/\\] | criSocket:\ *["']?npipe:
            | ^\ {0,2}-\ *["']?((powershell|cmd)(\.exe)?\ [-/Cc]|.*kubeadm\.exe)"#
        );
        if windows.is_match(text) { Format::Windows } else { Format::CloudInit }
    } else if head.starts_with('{') && text.contains("\"ignition\"") {
        Format::Ignition
    } else if regex!(r#"(?m)^version: *["']?v1alpha1"#).is_match(text)
        && regex!(r"(?m)^machine:").is_match(text)
    {
        Format::Talos
    } else {
        Format::Unrecognized
    }
}
