//! CPU types and flags.

use std::sync::LazyLock;

use regex::Regex;

use super::{Property, State};
use crate::error::{ApiError, ApiResult};

/// The families of QEMU's x86 models. Proxmox knows most of their variants, and the simulator takes all.
static BUILT_IN: LazyLock<Regex> = LazyLock::new(|| {
    let generic = "host|max|(kvm|qemu)(32|64)|x86-64-v(2|2-AES|3|4)|486|pentium[23]?|core2?duo|athlon|phenom";
    let intel = "Conroe|Penryn|Nehalem|Westmere|(Sandy|Ivy)Bridge|(Has|Broad)well|(Sky|Ice)lake-(Client|Server)\
        |Cascadelake-Server|Cooperlake|KnightsMill|(Sapphire|Granite)Rapids|(Sierra|Clearwater)Forest";
    let amd = "Opteron_G[1-5]|EPYC(-Rome|-Milan|-Genoa|-Turin)?";
    Regex::new(&format!(r"^({generic}|({intel}|{amd})(-noTSX)?(-IBRS|-IBPB|-v\d)?)$")).expect("it is valid")
});

const FLAGS: &str = "aes, amd-no-ssb, amd-ssbd, hv-evmcs, hv-tlbflush, ibpb, md-clear, nested-virt, pcid, \
    pdpe1gb, spec-ctrl, ssbd, virt-ssbd";

/// The type in a value of the `cpu` key.
pub(crate) fn cpu_type(value: &str) -> Option<String> {
    let mut cpu = Property::parse(value);
    cpu.pairs.remove("cputype").or(Some(cpu.head)).filter(|name| !name.is_empty())
}

impl State {
    pub fn check_cpu(&self, value: &str) -> ApiResult<()> {
        let name = cpu_type(value).unwrap_or_else(|| "kvm64".into());
        let is_known =
            |flag: &str| FLAGS.split(", ").any(|known| flag.strip_prefix(['+', '-']) == Some(known));
        let complaint = match name.strip_prefix("custom-") {
            Some(model) if !self.cpu_models.iter().any(|known| known == model) => {
                format!("Custom cputype '{model}' not found")
            }
            None if !BUILT_IN.is_match(&name) => {
                format!("Built-in cputype '{name}' is not defined (missing 'custom-' prefix?)")
            }
            _ if Property::parse(value).get("flags").is_some_and(|flags| !flags.split(';').all(is_known)) => {
                format!("VM-specific CPU flags must be a subset of: {FLAGS}")
            }
            _ => return Ok(()),
        };
        Err(ApiError::parameter("cpu", format!("invalid format - {complaint}\n")))
    }
}
