//! What a VM is made from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::{Name, Tag};

/// What the VM is made from: a template or an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.template) != has(self.image)", "message": "set exactly one of template and image"},
]))]
pub struct Source {
    /// A Proxmox VM template to clone. Each host may have its own copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<TemplateSelector>,
    /// A disk image that Proxmox downloads once per storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.name), has(self.vmid), has(self.tags)].exists_one(given, given)",
    "message": "set exactly one of name, vmid and tags",
}]))]
#[serde(rename_all = "camelCase")]
pub struct TemplateSelector {
    /// The template's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    /// The template's VMID.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 100, max = 999_999_999))]
    pub vmid: Option<u32>,
    /// Tags that the template has, all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 16))]
    pub tags: Vec<Tag>,
    /// `Subset` (the default) lets the template have other tags too, `Exact` does not, and `Closest` takes the one with the fewest others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag_match: Option<TagMatch>,
    /// A snapshot of the template to clone, in place of its present state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum TagMatch {
    #[default]
    Subset,
    Exact,
    Closest,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Image {
    /// Where the Proxmox hosts download the image from.
    #[schemars(length(max = 2048), extend("x-kubernetes-validations" = [
        {"rule": r"self.matches(r'(?i)^\s*https?://\S+\s*$')", "message": "must be an http:// or https:// URL"},
    ]))]
    pub url: String,
    /// The image's checksum, as `sha256:<hex>`. md5, sha1, sha224, sha384 and sha512 work too.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 160), extend("x-kubernetes-validations" = [{
        "rule": r"self.matches(r'(?i)^\s*((md5|sha(1|224|256|384|512)):\s*)?[0-9a-f]{32,128}\s*$')",
        "message": "must be an algorithm and a digest in hex, such as sha256:9f86d081...",
    }]))]
    pub checksum: Option<String>,
    /// The image's format. Omitted: by the URL's extension, where `.img` means qcow2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<DiskFormat>,
    /// The storage that keeps the download. Omitted: `capve`, else one with the content type `import`, shared first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DiskFormat {
    Qcow2,
    Raw,
    Vmdk,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum CloneMode {
    #[default]
    Full,
    Linked,
}
