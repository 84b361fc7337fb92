//! The cloud-init data that makes a Debian or Ubuntu image into the load balancer.

use super::{Config, PROGRAM, SCRIPT};
use crate::{bootstrap::WRITE_SENTINEL, seed::yaml::quote};

/// The unit is ours, so that the package's own unit and config files may be whatever the image has.
const UNIT: &str = "\
[Unit]
Description=HAProxy in front of the Kubernetes control plane
After=network.target

[Service]
ExecStart=/usr/local/sbin/capve-haproxy run
Restart=always
RestartSec=1
DynamicUser=yes
RuntimeDirectory=capve-haproxy
AmbientCapabilities=CAP_NET_BIND_SERVICE
LimitNOFILE=65536

[Install]
WantedBy=multi-user.target
";

/// HAProxy may start before the endpoint's address is up.
const SYSCTL: &str = "net.ipv4.ip_nonlocal_bind = 1\n-net.ipv6.ip_nonlocal_bind = 1\n";

impl Config {
    /// The load balancer's bootstrap data. It holds no secret, and writes the sentinel once HAProxy serves.
    pub fn cloud_config(&self) -> String {
        let files = [
            (PROGRAM, "0755", SCRIPT),
            ("/etc/capve-haproxy/haproxy.cfg", "0644", self.text()),
            ("/etc/systemd/system/capve-haproxy.service", "0644", UNIT),
            ("/etc/sysctl.d/90-capve-haproxy.conf", "0644", SYSCTL),
        ]
        .map(|(path, mode, content)| {
            format!("  - path: {path}\n    permissions: \"{mode}\"\n    content: {}\n", quote(content))
        });
        let command = format!("{PROGRAM} install {} && {WRITE_SENTINEL}", self.digest());
        format!("#cloud-config\nwrite_files:\n{}runcmd:\n  - {}\n", files.concat(), quote(&command))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_files_arrive_unchanged() {
        let config = Config::new("[2001:db8::1]:6443".parse().unwrap(), 6443, &[9345], &[]).unwrap();
        let data: Value = serde_saphyr::from_str(&config.cloud_config()).unwrap();
        assert_eq!(data["write_files"][0]["content"], SCRIPT);
        assert_eq!(data["write_files"][1]["content"], config.text());
        assert!(UNIT.contains(PROGRAM));
    }
}
