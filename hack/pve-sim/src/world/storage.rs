//! Storages, and what each kind of them can hold.

use serde::Deserialize;

use crate::Error;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum StorageKind {
    Dir,
    Nfs,
    Cifs,
    Cephfs,
    Lvm,
    Lvmthin,
    Zfspool,
    Rbd,
    Pbs,
}

impl StorageKind {
    pub(crate) fn holds_files(self) -> bool {
        matches!(self, Self::Dir | Self::Nfs | Self::Cifs | Self::Cephfs)
    }

    fn can_hold(self, content: &str) -> bool {
        let is_disk = matches!(content, "images" | "rootdir");
        let is_file = matches!(content, "iso" | "import" | "vztmpl" | "backup" | "snippets");
        match self {
            Self::Dir | Self::Nfs | Self::Cifs => is_disk || is_file,
            Self::Cephfs => is_file,
            Self::Lvm | Self::Lvmthin | Self::Zfspool | Self::Rbd => is_disk,
            Self::Pbs => content == "backup",
        }
    }

    /// Whether every storage of this kind is shared. `None` where the administrator says so.
    fn is_shared(self) -> Option<bool> {
        match self {
            Self::Dir | Self::Lvm => None,
            Self::Lvmthin | Self::Zfspool => Some(false),
            Self::Nfs | Self::Cifs | Self::Cephfs | Self::Rbd | Self::Pbs => Some(true),
        }
    }

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Storage {
    pub name: String,
    pub kind: StorageKind,
    /// Network storages are shared whatever this says.
    #[serde(default)]
    pub shared: bool,
    pub content: Vec<String>,
    #[serde(default = "Storage::size_gib")]
    pub size_gib: u64,
    /// The hosts that have it. Empty means all.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// Where its files are, which shows in logs and errors.
    #[serde(default)]
    pub path: Option<String>,
}

impl Storage {
    pub fn local(name: &str, kind: StorageKind, content: &[&str]) -> Self {
        let content = content.iter().map(ToString::to_string).collect();
        Self {
            name: name.into(),
            kind,
            shared: false,
            content,
            size_gib: Self::size_gib(),
            hosts: Vec::new(),
            path: None,
        }
    }

    pub fn shared(name: &str, kind: StorageKind, content: &[&str]) -> Self {
        Self { shared: true, ..Self::local(name, kind, content) }
    }

    fn size_gib() -> u64 {
        4096
    }

    /// The storage as Proxmox would have it, or why Proxmox has none like it.
    pub(crate) fn checked(self) -> Result<Self, Error> {
        let refuse = |what: String| {
            Err(Error::Invalid(format!(
                "storages: '{}' is of the kind {}, which {what}",
                self.name,
                self.kind.name()
            )))
        };
        if let Some(content) = self.content.iter().find(|content| !self.kind.can_hold(content)) {
            return refuse(format!("cannot hold '{content}'"));
        }
        if self.shared && self.kind.is_shared() == Some(false) {
            return refuse("cannot be shared".into());
        }
        Ok(Self { shared: self.kind.is_shared().unwrap_or(self.shared), ..self })
    }

    pub(crate) fn directory(&self) -> String {
        self.path.clone().unwrap_or_else(|| match self.kind {
            StorageKind::Dir if self.name == "local" => "/var/lib/vz".into(),
            StorageKind::Dir => format!("/var/lib/{}", self.name),
            _ => format!("/mnt/pve/{}", self.name),
        })
    }

    pub(crate) fn is_on(&self, host: &str) -> bool {
        self.hosts.is_empty() || self.hosts.iter().any(|name| name == host)
    }

    pub(crate) fn takes(&self, content: &str) -> bool {
        self.content.iter().any(|kind| kind == content)
    }
}
