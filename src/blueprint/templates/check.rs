//! Which values survive clusterctl's substitution. Whether they make sense is for `doctor` to say.

use regex::regex;

use super::Variable::{self, *};

/// Cluster API allows a file 10,240 characters, and the template adds a heading.
const MAX_FILE: usize = 10_200;

impl Variable {
    /// Says why clusterctl would garble `value` or fail on it, in a sentence that names the variable and the mend.
    pub(crate) fn check(self, value: &str) -> Result<(), String> {
        match self.mend(value).filter(|_| !value.is_empty()) {
            // The value is not repeated: a proxy's URL may hold a password.
            Some(mend) => Err(format!("{self} {mend}")),
            None => Ok(()),
        }
    }

    fn mend(self, value: &str) -> Option<&'static str> {
        let unless = |is_fine: bool, mend| (!is_fine).then_some(mend);
        // At the end of a line of YAML, white space and a carriage return do no harm.
        let line = value.trim_end();
        // YAML reads a leading zero as octal.
        let is_number = |text| regex!("^(0|[1-9][0-9]*)$").is_match(text);
        let number = "must be a whole number, without a unit, a leading zero, spaces or a line end";
        match self {
            IfEmpty => Some("must not be set: the templates rely on its being empty"),
            VmSshKeys => ssh_keys(value),
            ExtraCa => certificates(value),
            AllowedNodes | TemplateTags | NodeIpRanges | NodeIpv6Ranges | DnsServers => list(line),
            TemplateVmid | Vlan | IpPrefix | Ipv6Prefix => unless(is_number(line.trim_start()), number),
            ControlPlaneMachineCount
            | WorkerMachineCount
            | NumCores
            | NumSockets
            | MemoryMib
            | BootVolumeSize
            | ControlPlaneNumCores
            | ControlPlaneMemoryMib
            | ControlPlaneBootVolumeSize
            | WorkerNumCores
            | WorkerMemoryMib
            | WorkerBootVolumeSize => unless(is_number(value), number),
            KubernetesVersion => unless(
                regex!(r"^v?[0-9]+\.[0-9]+\.[0-9]+([+-][a-z0-9.+-]*[a-z0-9])?$").is_match(value),
                "must be a whole version such as v1.34.3, without spaces or a line end",
            ),
            TalosVersion => {
                unless(line.trim_start().starts_with(['v', '"', '\'']), "must start with v, as v1.11 does")
            }
            MachineRevision => unless(
                regex!("^[a-z0-9][a-z0-9-]{0,62}$").is_match(value),
                "becomes part of a name: use lower-case letters, digits and dashes, such as 2",
            ),
            ControlPlaneEndpointIp
            | Gateway
            | Ipv6Gateway
            | ImageUrl
            | ProxmoxRegion
            | PodCidrIpv6
            | ServiceCidrIpv6 => unless(
                regex!(r#"^[^\s"'\\]+$"#).is_match(value),
                "must be one word, without quotes, backslashes, spaces or a line end",
            ),
            ImageChecksum | TemplateName | ProxmoxStorage | ProxmoxFileStorage | ProxmoxPool | Bridge
            | PodCidr | ServiceCidr | KubeVipImage | VipNetworkInterface => unless(
                regex!(r#"^ *(\w[\w.:/@+-]*|"[^"\\\n]*"|'[^'\n]*')$"#).is_match(line),
                "must be one word, without brackets, commas or spaces",
            ),
            AptMirror | KubernetesAptMirror | RegistryMirror | GuestHttpProxy => unless(
                regex!(r"^ *https?://[!-~]+$").is_match(line) && !has_jinja(line),
                "must be one http:// or https:// URL: percent-encode spaces and braces in it",
            ),
            GuestNoProxy => unless(
                !line.contains(['\n', '\r', '{']),
                "must be hosts, domains and ranges on one line, with commas between them",
            ),
        }
    }
}

fn has_jinja(text: &str) -> bool {
    regex!(r"\{[{%#]").is_match(text)
}

fn ssh_keys(value: &str) -> Option<&'static str> {
    let is_key = |line: &str| regex!(r"^\s*(#|$)|(ssh|ecdsa|sk)-[a-z0-9@.-]+ +AAAA").is_match(line);
    if value.contains("PRIVATE KEY") {
        Some("holds a private key: use the file that ends in .pub")
    } else if has_jinja(value) {
        Some("has {{, {% or {#, which cloud-init would take for a template: remove it from the key's comment")
    } else if regex!(r"\r[^\n]|[\p{Cc}\u{2028}\u{2029}--[\t\r\n]]").is_match(value) {
        Some("has a control character: remove it from the key's comment")
    } else if !value.lines().all(is_key) {
        Some(
            "has a line that is no public key: give each key on one line, as \"$(cat ~/.ssh/id_ed25519.pub)\" does",
        )
    } else {
        (value.len() > MAX_FILE)
            .then_some("is longer than the 10 kB that Cluster API allows a file: give fewer keys")
    }
}

fn certificates(value: &str) -> Option<&'static str> {
    let pem = regex!(r"^(\s*-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----)+\s*$");
    if !pem.is_match(value) {
        Some("must hold certificates in PEM and nothing else, as \"$(openssl x509 -in ca.crt)\" prints one")
    } else {
        (value.len() > MAX_FILE)
            .then_some("is longer than the 10 kB that Cluster API allows a file: give only your own CA")
    }
}

fn list(line: &str) -> Option<&'static str> {
    let line = line.trim_start();
    let inside =
        line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(line).trim_matches(' ');
    let items: Vec<_> = inside.split_terminator(',').map(|item| item.trim_matches(' ')).collect();
    let is_word =
        |item: &&str| regex!(r#"^(\w[\w.:/+-]*[\w.+-]|\w|"[\w.:/+-]+"|'[\w.:/+-]+')$"#).is_match(item);
    let is_retyped = |item: &&str| {
        item.starts_with(|first: char| first.is_ascii_digit()) && item.parse::<f64>().is_ok()
            || regex!("(?i)^(y|n|yes|no|on|off|true|false|null)$").is_match(item)
    };
    if !items.iter().all(is_word) {
        Some(
            "must be a list on one line with commas, such as a,b or [a, b]; put an item that starts or ends with : in double quotes",
        )
    } else {
        (items.iter().any(is_retyped))
            .then_some("has an item that YAML reads as a number or a boolean: put it in double quotes, as in [k8s, \"1.34\"]")
    }
}
