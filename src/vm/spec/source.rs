//! What a VM is made from: finding the template, or naming the image.

use sha2::{Digest, Sha256};
use url::Url;

use crate::{
    api::{
        PveMachineSpec, Reason, State,
        names::Name,
        source::{self as api, CloneMode, DiskFormat, TagMatch, TemplateSelector},
    },
    datacenter::Vm,
    proxmox::{Checksum, Download, Host, Inventory, VmRef, Vmid},
};

#[derive(Clone, Debug)]
pub enum Source {
    Template(Selector, CloneMode),
    Image(Image),
}

impl Source {
    pub fn new(spec: &PveMachineSpec) -> Result<Self, String> {
        match (&spec.source.template, &spec.source.image) {
            (Some(template), None) => {
                Ok(Self::Template(Selector::new(template)?, spec.settings.clone.unwrap_or_default()))
            }
            (None, Some(image)) => Image::new(image).map(Self::Image),
            _ => Err("source: set exactly one of template and image".into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Vmid(Vmid),
    Name(String),
    Tags(Vec<String>),
    /// These tags and no other.
    ExactTags(Vec<String>),
    /// Of the templates with these tags, those with the fewest others.
    ClosestTags(Vec<String>),
}

impl Selector {
    pub(crate) fn new(selector: &TemplateSelector) -> Result<Self, String> {
        match (selector.vmid, &selector.name, &selector.tags[..]) {
            (Some(vmid), None, []) => Ok(Self::Vmid(Vmid(vmid))),
            (None, Some(name), []) => Ok(Self::Name(name.to_string())),
            (None, None, tags @ [_, ..]) => {
                let tags = tags.iter().map(ToString::to_string).collect();
                Ok(match selector.tag_match.unwrap_or_default() {
                    TagMatch::Subset => Self::Tags(tags),
                    TagMatch::Exact => Self::ExactTags(tags),
                    TagMatch::Closest => Self::ClosestTags(tags),
                })
            }
            _ => Err("source.template: set exactly one of name, vmid and tags".into()),
        }
    }

    fn matches(&self, vmid: Vmid, name: Option<&str>, tags: &[String]) -> bool {
        let is_within = |some: &[String], all: &[String]| {
            some.iter().all(|tag| all.iter().any(|other| other.eq_ignore_ascii_case(tag)))
        };
        match self {
            Self::Vmid(wanted) => *wanted == vmid,
            Self::Name(wanted) => name.is_some_and(|name| name.eq_ignore_ascii_case(wanted)),
            Self::Tags(wanted) | Self::ClosestTags(wanted) => is_within(wanted, tags),
            Self::ExactTags(wanted) => is_within(wanted, tags) && is_within(tags, wanted),
        }
    }

    /// The VMs whose config is worth reading. The inventory knows a new template only by its VMID.
    pub fn candidates(&self, inventory: &Inventory) -> Vec<VmRef> {
        let rows = inventory.vms.values().filter(|row| row.is_template || matches!(self, Self::Vmid(_)));
        rows.filter(|row| !row.is_container && inventory.is_online(&row.at.host))
            .filter(|row| self.matches(row.at.vmid, row.name.as_deref(), &row.tags))
            .map(|row| row.at.clone())
            .collect()
    }

    /// Whether `vm` is a real template, and the one meant.
    pub fn accepts(&self, vm: &Vm) -> bool {
        vm.config.flag("template") && self.matches(vm.at.vmid, vm.config.get("name"), &vm.config.tags())
    }

    /// The copies of the template among the `candidates`: at least one, and at most one on a host.
    pub fn copies<'a>(&self, candidates: &'a [Vm], inventory: &Inventory) -> Result<Vec<&'a Vm>, State> {
        let mut copies: Vec<_> = candidates.iter().filter(|vm| self.accepts(vm)).collect();
        if matches!(self, Self::ClosestTags(_)) {
            let fewest = copies.iter().map(|vm| vm.config.tags().len()).min();
            copies.retain(|vm| Some(vm.config.tags().len()) == fewest);
        }
        let twin = |vm: &Vm| copies.iter().find(|other| other.at.host == vm.at.host && other.at != vm.at);
        if let Some((one, other)) = copies.iter().find_map(|vm| Some((&vm.at, &twin(vm)?.at))) {
            return Err(State::invalid(format!(
                "source.template: {self} fits both {} and {} on {}; rename or retag one, or give a vmid",
                one.vmid, other.vmid, one.host
            )));
        }
        if copies.is_empty() { Err(self.not_found(candidates, inventory)) } else { Ok(copies) }
    }

    fn not_found(&self, candidates: &[Vm], inventory: &Inventory) -> State {
        let rows = || inventory.vms.values();
        if let Some(Vm { at, .. }) = candidates.iter().find(|vm| !vm.config.flag("template")) {
            let command = format!("qm template {}", at.vmid);
            let detail =
                format!("source.template: {at} is not a template; if it is meant to be one, run `{command}`");
            return State::invalid(detail).with_command(command);
        }
        let matching =
            |row: &&crate::proxmox::VmRow| self.matches(row.at.vmid, row.name.as_deref(), &row.tags);
        if let Some(row) = rows().filter(matching).find(|row| !inventory.is_online(&row.at.host)) {
            return State::new(
                Reason::HostUnreachable,
                format!("the template is {}, and that host is offline", row.at),
            );
        }
        let known = rows().filter(|row| row.is_template && !row.is_container).take(10);
        let known: Vec<_> =
            known.map(|row| format!("{} ({})", row.name.as_deref().unwrap_or("?"), row.at.vmid)).collect();
        let others = match &known[..] {
            [] => "the token sees no template at all, and needs VM.Audit on it".to_owned(),
            known => format!("the token sees {}", known.join(", ")),
        };
        State::invalid(format!("source.template: no template has {self}; {others}"))
    }
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Vmid(vmid) => write!(f, "the VMID {vmid}"),
            Self::Name(name) => write!(f, "the name {name}"),
            Self::Tags(tags) | Self::ClosestTags(tags) => write!(f, "the tags {}", tags.join(", ")),
            Self::ExactTags(tags) => write!(f, "the tags {} and no other", tags.join(", ")),
        }
    }
}

/// The copy that `host` can clone: its own, or else one whose volumes are all on storage that it shares.
pub fn copy_for<'a>(host: &Host, copies: &[&'a Vm], inventory: &Inventory) -> Option<&'a Vm> {
    let is_shared = |vm: &Vm| {
        let mut volumes = vm.config.drives().into_iter().filter_map(|drive| drive.volume());
        volumes.all(|volume| {
            inventory
                .storage(host, volume.storage())
                .is_some_and(|storage| storage.shared && storage.available)
        })
    };
    copies.iter().find(|vm| vm.at.host == *host).or_else(|| copies.iter().find(|vm| is_shared(vm))).copied()
}

#[derive(Clone, Debug)]
pub struct Image {
    pub download: Download,
    /// Made from the URL and the checksum, so that equal images are fetched once and others never clash.
    pub file_name: String,
    pub storage: Option<String>,
}

impl Image {
    fn new(image: &api::Image) -> Result<Self, String> {
        let url = Url::parse(image.url.trim())
            .map_err(|error| format!("source.image.url is not a URL: {error}"))?;
        let file = url.path().rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let (stem, extension) = file.rsplit_once('.').unwrap_or((&file, ""));
        let format = image_format(extension, image.format)?;
        let checksum = image.checksum.as_deref().map(checksum).transpose()?;
        let identity =
            Sha256::digest(format!("{url} {}", checksum.as_ref().map_or("", |checksum| &checksum.hex)));
        let stem: String =
            stem.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(60).collect();
        Ok(Self {
            file_name: format!("capve-{stem}-{}.{format}", hex::encode(&identity[..6])),
            download: Download { url: url.into(), checksum },
            storage: image.storage.as_ref().map(Name::to_string),
        })
    }

    /// `text` without the parts of the URL that may be a credential.
    pub fn redact(&self, text: &str) -> String {
        let Ok(url) = Url::parse(&self.download.url) else { return text.to_owned() };
        let secrets = [url.query(), url.password(), Some(url.username())].into_iter().flatten();
        secrets
            .filter(|secret| !secret.is_empty())
            .fold(text.to_owned(), |text, secret| text.replace(secret, "[redacted]"))
    }
}

fn image_format(extension: &str, given: Option<DiskFormat>) -> Result<DiskFormat, String> {
    let cannot = |what: &str| {
        Err(format!(
            "source.image.url: Proxmox cannot import {what} (.{extension}); give an uncompressed qcow2, raw or \
             vmdk disk, or make a template of it by hand"
        ))
    };
    match (extension, given) {
        ("gz" | "xz" | "bz2" | "zst" | "lzo" | "zip" | "tar" | "tgz", _) => cannot("a compressed image"),
        ("iso" | "ova" | "vhd" | "vhdx" | "vdi", _) => cannot("this kind of file as a disk"),
        (_, Some(format)) => Ok(format),
        ("qcow2" | "img", None) => Ok(DiskFormat::Qcow2),
        ("raw", None) => Ok(DiskFormat::Raw),
        ("vmdk", None) => Ok(DiskFormat::Vmdk),
        _ => {
            Err("source.image.format: the URL does not show the format; set it to qcow2, raw or vmdk".into())
        }
    }
}

fn checksum(text: &str) -> Result<Checksum, String> {
    const DIGITS: [(&str, usize); 6] =
        [("md5", 32), ("sha1", 40), ("sha224", 56), ("sha256", 64), ("sha384", 96), ("sha512", 128)];
    let text = text.trim().to_ascii_lowercase();
    let (named, hex) = text.split_once(':').map_or((None, &*text), |(name, hex)| (Some(name), hex.trim()));
    let fitting =
        DIGITS.iter().find(|(name, digits)| *digits == hex.len() && named.is_none_or(|named| named == *name));
    match fitting {
        Some((algorithm, _)) if hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
            Ok(Checksum { algorithm, hex: hex.into() })
        }
        _ => Err(format!(
            "source.image.checksum has {} digits, which does not fit its algorithm: sha256 has 64 and sha512 has 128",
            hex.len()
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(url: &str, checksum: Option<&str>) -> Result<Image, String> {
        Image::new(&api::Image { url: url.into(), checksum: checksum.map(Into::into), ..Default::default() })
    }

    #[test]
    fn an_img_is_stored_under_a_name_that_proxmox_takes() {
        let name = image("https://example.com/Noble%20server.IMG?x=1\n", None).unwrap().file_name;
        assert!(name.starts_with("capve-noble-20server-") && name.ends_with(".qcow2"), "{name}");
    }

    #[test]
    fn the_name_changes_with_the_checksum_but_not_with_its_spelling() {
        let name = |checksum: &str| image("https://example.com/a.qcow2", Some(checksum)).unwrap().file_name;
        let (a, b) = ("a".repeat(64), "b".repeat(64));
        assert_eq!(name(&a), name(&format!(" SHA256:{}\r\n", a.to_uppercase())));
        assert_ne!(name(&a), name(&b));
    }

    #[test]
    fn what_cannot_be_imported_is_refused_with_the_reason() {
        assert!(image("https://example.com/a.raw.xz", None).unwrap_err().contains("compressed"));
        assert!(image("https://example.com/latest", None).unwrap_err().starts_with("source.image.format"));
        assert!(
            image("https://example.com/a.img", Some(&format!("sha512:{}", "a".repeat(64))))
                .unwrap_err()
                .contains("64 digits")
        );
    }

    #[test]
    fn a_signed_url_stays_out_of_messages() {
        let url = "https://user:hunter2@example.com/a.img?sig=abc123";
        let text = image(url, None).unwrap().redact(&format!("download of {url} failed"));
        assert!(
            !text.contains("hunter2") && !text.contains("abc123") && text.contains("example.com/a.img"),
            "{text}"
        );
    }
}
