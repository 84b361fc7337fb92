//! Files and commands that prepare a guest for Kubernetes.
//!
//! The scripts pass through clusterctl, jinja and Go templates, so they use the braces of none of these.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::blueprint::{
    design::{Content, Design, Distribution, Downloads},
    node::{Node, map},
};

pub const SSH_KEYS: &str = "/etc/capve/ssh-keys";

/// Files to write, and commands to run before the distribution's own.
#[derive(Default)]
pub struct Setup {
    pub files: Vec<Node>,
    pub commands: Vec<Node>,
}

impl Setup {
    /// Writes a script and runs it with `arguments`.
    pub fn script(path: &str, script: &str, arguments: &str) -> Self {
        let files = vec![map! { "path": path, "permissions": "0755", "content": script }];
        Self { files, commands: vec![format!("{path} {arguments}").trim_end().into()] }
    }

    pub fn noted(self, comment: &'static str) -> Self {
        Self { commands: self.commands.into_iter().map(|command| command.noted(comment)).collect(), ..self }
    }

    pub fn then(self, next: Self) -> Self {
        Self { files: [self.files, next.files].concat(), commands: [self.commands, next.commands].concat() }
    }

    /// Runs the SSH keys' script first, so that one can log in to watch the rest. Their file comes last, since a
    /// template's document must end with it.
    pub fn with_ssh_keys(self, design: &Design) -> Self {
        let Some(keys) = &design.ssh_keys else { return self };
        // Without `.sh`, the redaction of guests' logs would take the script's lines for keys.
        let (path, user) = match design.distribution {
            Distribution::Flatcar => ("/opt/bin/add-ssh-keys.sh", "core"),
            _ => ("/usr/local/sbin/add-ssh-keys.sh", "root"),
        };
        let mut script = Self::script(path, include_str!("../scripts/add-ssh-keys.sh"), user);
        script.files.push(file(SSH_KEYS, keys));
        Self {
            files: [self.files, script.files].concat(),
            commands: [script.commands, self.commands].concat(),
        }
    }
}

/// A private file. Literal text is encoded if jinja or YAML could change it.
pub fn file(path: &str, content: &Content) -> Node {
    let content = match content {
        Content::Substituted(content) => map! { "content": content },
        Content::Literal(text) if regex::regex!(r"\{[{%#]|[^ -~\n]|^\s").is_match(text) => {
            map! { "encoding": "base64", "content": BASE64_STANDARD.encode(text) }
        }
        Content::Literal(text) => map! { "content": text },
    };
    map! { "path": path, "permissions": "0600" }.and(content)
}

pub fn install_kubernetes(version: &str) -> Setup {
    let script = include_str!("../scripts/install-kubernetes.sh");
    Setup::script(
        "/usr/local/sbin/install-kubernetes",
        script,
        &format!("{version} registry.k8s.io || exit 1"),
    )
}

/// Points apt and containerd at the mirrors and the proxy, and has the guest trust the extra CA.
pub fn downloads(design: &Design) -> Setup {
    let Some(downloads) = &design.downloads else { return Setup::default() };
    let Downloads { apt_mirror, kubernetes_apt_mirror, registry_mirror, http_proxy, no_proxy, extra_ca } =
        downloads;
    let mut settings = format!(
        "apt-mirror={apt_mirror}\nkubernetes-apt-mirror={kubernetes_apt_mirror}\n\
         registry-mirror={registry_mirror}\nhttp-proxy={http_proxy}\n"
    );
    let ranges = design.network.pods.iter().chain(&design.network.services).filter_map(|range| match range {
        Node::Text(range) | Node::Verbatim(range) => Some(range),
        _ => None,
    });
    for direct in no_proxy.iter().chain([&design.endpoint]).chain(ranges) {
        settings.extend(["no-proxy=", direct, "\n"]);
    }

    let mut setup = Setup::script(
        "/var/lib/cloud/instance/scripts/vendor/00-configure-downloads",
        include_str!("../scripts/configure-downloads.sh"),
        "|| exit 1",
    )
    .noted("cloud-init has run this once, before the guest agent was installed. Here a failure stops the bootstrap.");
    setup.files.push(file("/etc/capve/downloads", &design.content(settings)));
    setup.files.extend(extra_ca.iter().map(|content| file("/etc/capve/extra-ca", content)));
    setup
}
