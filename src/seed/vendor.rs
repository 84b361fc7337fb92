//! The seed's `vendor-data`: scripts that cloud-init runs beside the bootstrap data.
//!
//! They are scripts because cloud-config from the vendor loses each key that the user-data has too (`runcmd`,
//! `bootcmd`, `packages`).

use super::yaml::quote;
use super::{Interface, Route};

/// cloud-init runs a boot hook on every boot, before any command of the user-data.
const MEND_NETWORK: &str = include_str!("mend-network.sh");

/// cloud-init runs a plain script once per instance, just before the user-data's `runcmd`.
const INSTALL_AGENT: &str = include_str!("install-agent.sh");

/// This one has itself run again after the user-data's `runcmd`.
const CRASH_REPORT: &str = include_str!("crash-report.sh");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Boot {
    First { install_agent: bool },
    Later,
}

pub(super) fn vendor_data(interfaces: &[Interface], boot: Boot) -> String {
    let part = |kind: &str, script: &str| format!("- type: text/{kind}\n  content: {}\n", quote(script));
    let mut archive = String::from("#cloud-config-archive\n");
    archive += &part("cloud-boothook", &network_hook(interfaces, boot));
    if let Boot::First { install_agent } = boot {
        archive += &part("x-shellscript", CRASH_REPORT);
        archive.extend(install_agent.then(|| part("x-shellscript", INSTALL_AGENT)));
    }
    archive
}

/// Names and MAC addresses have been validated, so none needs quoting for the shell.
fn network_hook(interfaces: &[Interface], boot: Boot) -> String {
    let mut hook = format!("{MEND_NETWORK}\n");
    for interface in interfaces {
        let Interface { name, mac, dhcp4, .. } = interface;
        hook += &format!("rename {name} {}\n", mac.to_ascii_lowercase());
        // A new identity brings a new address, which a machine that has joined may not survive.
        if *dhcp4 && boot != Boot::Later {
            hook += &format!("identify_by_mac {name}\n");
        }
        for Route { to, via, metric, table } in interface.routes_with_gateways() {
            hook += &format!("add_route {name} {}", to.trunc());
            hook.extend(via.map(|via| format!(" via {via}")));
            hook.extend(metric.map(|metric| format!(" metric {metric}")));
            hook.extend(table.map(|table| format!(" table {table}")));
            hook.push('\n');
        }
    }
    hook + "exit 0\n"
}
