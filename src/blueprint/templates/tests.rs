use std::{collections::BTreeMap, env, fs, path::Path};

use serde_json::Value;
use strum::IntoEnumIterator;

use super::{Flavor, Variable, Variable::*, class};
use crate::blueprint::Blueprint;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files() -> BTreeMap<String, String> {
    let file = |flavor| match flavor {
        Flavor::Default => "cluster-template.yaml".to_owned(),
        flavor => format!("cluster-template-{flavor}.yaml"),
    };
    let flavors = Flavor::iter().map(|flavor| (file(flavor), flavor.template()));
    flavors.chain([("clusterclass-pve.yaml".to_owned(), class::template())]).collect()
}

#[test]
fn the_templates_are_current() {
    let (folder, fresh) = (repository().join("templates"), files());
    if env::var_os("UPDATE_TEMPLATES").is_some() {
        fresh.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap())
    };
    let stored: BTreeMap<_, _> = fs::read_dir(&folder).unwrap().map(Result::unwrap).map(read).collect();
    assert!(stored.keys().eq(fresh.keys()), "templates/ has {:?}", stored.keys());
    assert!(stored == fresh, "templates/ is stale: run `make templates`");
}

#[test]
fn templates_are_yaml_before_substitution() {
    for (name, text) in files() {
        let objects: Vec<Value> =
            serde_saphyr::from_multiple(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(
            objects.iter().all(|object| object["kind"].is_string() && object["spec"].is_object()),
            "{name}"
        );
    }
}

#[test]
fn scripts_have_nothing_that_clusterctl_or_jinja_would_take() {
    let scripts = fs::read_dir(repository().join("src/blueprint/scripts")).unwrap();
    for path in scripts.map(|entry| entry.unwrap().path()) {
        let script = fs::read_to_string(&path).unwrap();
        for special in ["${", "$$", "{{", "{%", "{#"] {
            assert!(!script.contains(special), "{path:?} has {special}");
        }
    }
}

#[test]
fn the_class_has_none_of_clusterctls_variables() {
    assert!(!class::template().contains("${"));
}

#[test]
fn every_variable_is_read_and_documented() {
    let manual = fs::read_to_string(repository().join("docs/templates.md")).unwrap();
    let read: Vec<_> = Flavor::iter().flat_map(Blueprint::variables_of).collect();
    for variable in Variable::all() {
        assert!(read.contains(&variable), "no flavor reads {variable}");
        assert!(manual.contains(&format!("`{variable}`")), "docs/templates.md lacks {variable}");
    }
}

#[test]
fn a_flavor_reads_only_the_variables_of_its_features() {
    let readers = |variable| {
        let flavors = Flavor::iter().filter(|flavor| Blueprint::variables_of(*flavor).contains(&variable));
        flavors.map(|flavor| flavor.to_string()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(readers(TemplateVmid), "vm-template flatcar");
    assert_eq!(readers(Gateway), "static dual-stack load-balancer");
    assert_eq!(readers(NodeIpv6Ranges), "dual-stack");
    assert_eq!(readers(KubeVipImage), "default static dual-stack machine-pool vm-template flatcar k3s");
    assert_eq!(readers(ExtraCa), "default static dual-stack machine-pool load-balancer vm-template");
    assert_eq!(readers(MemoryMib).split(' ').count(), Flavor::iter().count());
}

const PEM: &str = "-----BEGIN CERTIFICATE-----\r\nMIIB+/8=\r\n-----END CERTIFICATE-----\r\n";

#[test]
fn what_people_type_passes_the_check() {
    let cases: &[(Variable, &[&str])] = &[
        (
            VmSshKeys,
            &["ssh-rsa AAAA Bob's: #1, [x]\r\n\r\n# old\r\nrestrict ssh-ed25519 AAAA\r", "\"ssh-rsa AAAA\""],
        ),
        (AllowedNodes, &["pve1", "pve1,pve2", " [pve1, pve2]\r", r#"["pve1","2"]"#, "[]", ""]),
        (DnsServers, &["192.0.2.1, 2001:db8::1"]),
        (NodeIpRanges, &["192.0.2.60-192.0.2.69,192.0.2.128/28"]),
        (ProxmoxPool, &["100", "teams/a", "\"100\"", "k8s\r"]),
        (KubernetesVersion, &["v1.34.3", "v1.36.4+k3s1", "1.35.0-rc.1"]),
        (Vlan, &["20\r"]),
        (GuestHttpProxy, &["http://me:p%40ss'$x@proxy.example:3128/"]),
        (ExtraCa, &[PEM, &PEM.repeat(2)]),
    ];
    for (variable, values) in cases {
        for value in *values {
            assert_eq!(variable.check(value), Ok(()), "{value:?}");
        }
    }
}

#[test]
fn what_substitution_cannot_take_is_named_with_its_mend() {
    for (variable, value, mend) in [
        (VmSshKeys, "ssh-rsa AAAA {{ me }}", "remove it from the key's comment"),
        (VmSshKeys, "ssh-rsa AAAA a\rb", "control character"),
        (VmSshKeys, "~/.ssh/id_ed25519.pub", "no public key"),
        (VmSshKeys, "-----BEGIN OPENSSH PRIVATE KEY-----", ".pub"),
        (VmSshKeys, &"ssh-rsa AAAA\n".repeat(800), "fewer keys"),
        (AllowedNodes, "pve1 pve2", "with commas"),
        (AllowedNodes, "[pve1", "with commas"),
        (AllowedNodes, "pve1\npve2", "one line"),
        (TemplateTags, "k8s;v1.34", "with commas"),
        (TemplateTags, "k8s,1.30", "double quotes"),
        (MemoryMib, "4G", "without a unit"),
        (WorkerNumCores, "4\r", "line end"),
        (Vlan, "010", "leading zero"),
        (KubernetesVersion, "1.34", "whole version"),
        (MachineRevision, "Two", "lower-case"),
        (ControlPlaneEndpointIp, "192.0.2.1\r", "line end"),
        (Bridge, "vmbr0 vmbr1", "one word"),
        (GuestHttpProxy, "me:secret@proxy.example", "http://"),
        (ExtraCa, "/etc/ssl/ca.crt", "PEM"),
        (IfEmpty, "x", "must not be set"),
    ] {
        let message = variable.check(value).unwrap_err();
        assert!(message.starts_with(variable.name()) && message.contains(mend), "{value:?}: {message}");
        assert!(!message.contains("secret"), "{message}");
    }
}
