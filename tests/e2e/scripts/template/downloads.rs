//! From the variables for mirrors, a proxy and a CA to the guest's configuration.

use std::fs;

use super::{Sandbox, stock_image};
use crate::substitution::generate;

/// cloud-init runs the script, and then the bootstrap does.
const TWICE: &str = "/run/configure && /run/configure";

fn guest(variables: &[(&str, &str)]) -> Sandbox {
    let (sandbox, generated) = (stock_image(), generate("", variables));
    sandbox.write(
        "/run/configure",
        &generated.file("/var/lib/cloud/instance/scripts/vendor/00-configure-downloads"),
    );
    for path in ["/etc/capve/downloads", "/etc/capve/extra-ca"] {
        sandbox.write(path, &generated.file(path));
    }
    // Debian's awk is a link through /etc, which the sandbox hides.
    std::os::unix::fs::symlink(fs::canonicalize("/usr/bin/awk").unwrap(), sandbox.path("/bin/awk")).unwrap();
    sandbox
}

#[test]
fn with_nothing_set_nothing_changes() {
    let sandbox = guest(&[]);
    let files = "find /etc -type f -size +0 -exec cksum {} + | sort";
    let before = sandbox.output(files);
    sandbox.output(TWICE);
    assert_eq!((sandbox.output(files), sandbox.read("/run/calls")), (before, String::new()));
    sandbox.output("/run/install v1.34.3 registry.k8s.io");
    assert!(!sandbox.read("/etc/containerd/config.toml").contains("config_path"));
}

#[test]
fn mirrors_replace_the_archives_and_come_before_the_registries() {
    let sandbox = guest(&[
        ("APT_MIRROR", "http://m.example/debian/\r"),
        ("KUBERNETES_APT_MIRROR", "http://m.example/k8s"),
        ("REGISTRY_MIRROR", "https://m.example/v2/cache"),
    ]);
    let lists = "/etc/apt/sources.list.d/debian.sources";
    sandbox.write(
        lists,
        "URIs: mirror+file:///etc/apt/mirrors/debian.list\n\nURIs: http://a.example/debian-security\n",
    );
    sandbox.write(
        "/etc/apt/sources.list",
        "deb [a=b] http://a.example/ubuntu/ noble\ndeb http://b.example/x y\n",
    );
    sandbox.output(&format!("{TWICE} && /run/install v1.34.3 registry.k8s.io"));
    assert_eq!(
        sandbox.read(lists),
        "URIs: http://m.example/debian\n\nURIs: http://m.example/debian-security\n"
    );
    assert_eq!(
        sandbox.read("/etc/apt/sources.list"),
        "deb [a=b] http://m.example/debian noble\ndeb http://b.example/x y\n"
    );
    let kubernetes = sandbox.read("/etc/apt/sources.list.d/kubernetes.list");
    assert!(kubernetes.contains(" http://m.example/k8s/core:/stable:/v1.34/deb/ /"), "{kubernetes}");
    assert!(!sandbox.read("/run/calls").contains("pkgs.k8s.io"));
    assert!(
        sandbox.read("/etc/containerd/config.toml").contains("config_path = \"/etc/containerd/certs.d\"")
    );
    let hosts = sandbox.read("/etc/containerd/certs.d/_default/hosts.toml");
    assert!(
        hosts.contains("[host.\"https://m.example/v2/cache\"]") && hosts.contains("override_path = true")
    );
}

#[test]
fn the_proxy_serves_apt_curl_and_containerd_but_not_the_cluster() {
    let proxy = ("GUEST_HTTP_PROXY", "http://me:a'$(id)\"\\@p.example:3128");
    let sandbox = guest(&[proxy, ("GUEST_NO_PROXY", "[m.example, .lan]"), ("POD_CIDR", "100.64.0.0/16")]);
    let encoded = "http://me:a%27$(id)%22%5C@p.example:3128";
    sandbox.stand_in("curl", r#"echo "$https_proxy $no_proxy" >/run/seen"#);
    sandbox.output(&format!("{TWICE} && /run/install v1.34.3 registry.k8s.io"));
    let seen = sandbox.read("/run/seen");
    assert!(seen.starts_with(&format!("{encoded} localhost,")), "{seen}");
    assert!(seen.ends_with(",m.example,.lan,192.0.2.50,100.64.0.0/16,10.96.0.0/12\n"), "{seen}");
    let apt = sandbox.read("/etc/apt/apt.conf.d/90capve-proxy");
    assert!(apt.contains(&format!("Acquire::https::Proxy \"{encoded}\";")), "{apt}");
    assert!(apt.contains("Acquire::http::Proxy::m.example DIRECT;"), "{apt}");
    let unit = sandbox.read("/etc/systemd/system/containerd.service.d/proxy.conf");
    assert!(unit.contains("EnvironmentFile=/etc/capve/downloads.env"));
}

#[test]
fn certificates_survive_being_folded() {
    let pem = |name: &str| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap().cert.pem();
    let pems = [pem("a.example"), pem("b.example")];
    let sandbox = guest(&[("EXTRA_CA", &pems.concat().replace('\n', "\r\n"))]);
    sandbox.stand_in("update-ca-certificates", "");
    let folder = "/usr/local/share/ca-certificates";
    let prepare = format!("mount -n -t tmpfs none /usr/local && mkdir -p {folder}");
    let second = sandbox.output(&format!("{prepare} && {TWICE} && cat {folder}/capve-2.crt"));
    assert_eq!(second, pems[1]);
    let calls = sandbox.read("/run/calls");
    assert!(
        calls.starts_with("update-ca-certificates") && calls.ends_with("restart containerd\n"),
        "{calls}"
    );
}
