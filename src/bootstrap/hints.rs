//! What to do about each cause. `docs/failures.md` says more.

use crate::api::report::Cause;

pub(super) const IGNITION: &str = "Ignition data needs an image built for Proxmox, such as Flatcar's proxmoxve \
    image. If it is one, read `journalctl -u kubeadm` in the guest, or its console.";
pub(super) const TALOS: &str = "Use Talos's nocloud image, and read the VM's console or `talosctl dmesg`.";
pub(super) const WINDOWS: &str = "Check that cloudbase-init has the NoCloud service and the user-data plugin on, and read its log in the guest.";

pub(super) const MISSING_KEY: &str = "cloud-init renders a key that the seed lacks as CI_MISSING_JINJA_VAR/<key>. \
    Use one that it has, such as ds.meta_data.local_hostname.";

pub(super) const PACKAGE_LOCK: &str = "Another process holds the package manager's lock, most often an automatic \
    upgrade. Wait for it with `apt-get -o DPkg::Lock::Timeout=300`, or turn unattended upgrades off in the image.";
pub(super) const PACKAGE_VERSION: &str = "No repository has that version. Check the Machine's Kubernetes version, and \
    that the repository is the one for its minor version.";
pub(super) const PACKAGE_DEPENDENCY: &str = "Install the dependency in the same command and from the same repository, or lift the pin or hold that keeps it back.";
pub(super) const PACKAGE_KEY: &str = "Install the repository's current signing key at the path that its signed-by or \
    gpgkey names, before the first update. Run gpg with --batch --yes, since there is no terminal.";
pub(super) const FILE_SYSTEM: &str =
    "That path cannot be written. Use another, or mount or remount its file system before this command.";
const DNS: &str = "A name does not resolve in the guest. Check the name, and the DNS servers: those from DHCP, or \
    `nameservers` on the machine or the PveCluster.";

pub(super) fn unresolved_name() -> &'static regex::Regex {
    regex!(
        r"(?xi-u) temporary\ failure\ (resolving|in\ name\ resolution) | could\ ?n[o']t\ resolve\ (host|proxy|')
        | unable\ to\ resolve\ host\ address | name\ or\ service\ not\ known | no\ such\ host | server\ misbehaving
        | dial\ (tcp|udp):\ lookup\  | something\ wicked\ happened\ resolving | bad\ address\ '"
    )
}

/// The mend for an error that reads the same whichever program meets it.
pub(super) fn for_words(error: &str) -> Option<&'static str> {
    let mends = [
        (unresolved_name(), DNS),
        (
            regex!(r"not yet valid|not valid yet|certificate has expired|Release file for .* is expired"),
            "The guest's clock is wrong, or else the certificate or index is out of date. A VM starts with its \
             host's time: check NTP on the host.",
        ),
        (
            regex!(r"none of the public keys .* are pinned"),
            "discovery.bootstrapToken.caCertHashes does not match the CA at the endpoint. Leave it out, so that \
             Cluster API fills it in, and check that no other cluster answers at the endpoint.",
        ),
        (
            regex!(r"local issuer certificate|self.signed certificate|NOT trusted|pull .*unknown authority"),
            "The guest does not trust that server's certificate. Add the CA of the mirror or proxy to the guest.",
        ),
        (
            regex!(r"(?i)(pull|resolve) .*(image|reference).*(not found|manifest unknown)"),
            "The registry has no such image. Check the Kubernetes version, imageRepository and the image's tag.",
        ),
        (
            regex!(r"(?i)pull access denied|pull .*(unauthorized|forbidden|too many requests)"),
            "The registry refuses the pull. Give containerd credentials for it, or use a mirror.",
        ),
        (
            regex!(r"labels specified with --node-labels|not allowed to set the following labels"),
            "A kubelet may not give itself that label. Take it out of node-labels, and put it on the Machine's \
             template: Cluster API copies node-role.kubernetes.io labels to the Node.",
        ),
        (
            regex!(r"unknown flag|flag provided but not defined|unrecognized feature gate"),
            "This version does not have that flag. Take it out of extraArgs or kubeletExtraArgs.",
        ),
        (
            regex!(r"cgroupsPath|cgroup driver"),
            "Give the kubelet and the container runtime the same cgroup driver: systemd for the kubelet, and \
             SystemdCgroup = true for containerd.",
        ),
        (
            regex!(r"can't create .*No such file|Directory nonexistent"),
            "That file's folder does not exist. Make it first, with `mkdir -p`.",
        ),
        (regex!(r"\[Y/n\] Abort\."), "No one is there to answer the package manager. Give it -y."),
        (
            regex!(r"Held packages were changed"),
            "The image holds those packages. Give apt --allow-change-held-packages, or run `apt-mark unhold` first.",
        ),
        (
            regex!(r"Hash Sum mismatch|File has unexpected size"),
            "The mirror is in the middle of a sync, or a proxy's cache is stale. Try again, or use another mirror.",
        ),
        (
            regex!(r"Failed to fetch [^ ]+\.deb +404"),
            "The package index is older than the mirror. Run `apt-get update` before the install.",
        ),
        (
            regex!(r"server gave HTTP response to HTTPS client"),
            "That server speaks plain HTTP. Give it TLS, or name it with http:// in containerd's hosts.toml.",
        ),
        (
            regex!(r#"https://[^ ]+/api/v1/[^ ]+": Forbidden|proxyconnect tcp"#),
            "The request went to the HTTP proxy. Check the proxy's address, and that NO_PROXY has the control-plane endpoint.",
        ),
        (
            regex!(r"failed to load TOML"),
            "Mend /etc/containerd/config.toml at the place that the error names.",
        ),
        (
            regex!(r"not run on a host using cgroup v1"),
            "This kubelet needs cgroup v2. Use an image that has it, or set failCgroupV1: false for the kubelet.",
        ),
        (
            regex!(r"Failed at step EXEC"),
            "The unit's program is missing or cannot run. Install it at that path, or correct the unit's ExecStart.",
        ),
        (
            regex!(r"running with swap on"),
            "Turn swap off in the image, or add `swapoff -a` to preKubeadmCommands.",
        ),
    ];
    mends.into_iter().find(|(words, _)| words.is_match(error)).map(|(_, mend)| mend)
}

pub(super) fn for_cause(cause: Cause) -> Option<&'static str> {
    use Cause::*;
    Some(match cause {
        UserDataNotParsed => {
            "Mend the YAML at that line of the bootstrap data. A value that holds a colon and a space needs quotes."
        }
        UserDataNotRecognized => {
            "Start the data with #cloud-config (after `## template: jinja`, if it has that), or use an image that \
             reads its format."
        }
        UserDataRejected => {
            "Give that key the type that cloud-init expects; a command that holds a colon and a space needs quotes. \
             `cloud-init schema --system` in the guest lists all such errors."
        }
        TemplateError => {
            "cloud-init renders the data with jinja. Put other {{ }} and {# between {% raw %} and {% endraw %}, and \
             refer only to meta-data that the seed has."
        }
        SeedNotFound => {
            "Check that the VM has exactly one cidata CD-ROM, that the image's kernel can read it, and that its \
             datasource_list includes NoCloud."
        }
        CloudInitDisabled => {
            "Remove /etc/cloud/cloud-init.disabled and any cloud-init=disabled kernel argument from the template."
        }
        CloudInitNotRun => "If this lasts, install cloud-init in the template and enable its services.",
        CloudInitModuleFailed => {
            "Mend that module's part of the bootstrap data. /var/log/cloud-init.log in the guest has the traceback."
        }
        CloudInitFailed => "Read the traceback in the guest's /var/log/cloud-init.log.",
        NetworkConfigInvalid => "Check the machine's interfaces, addresses, gateway and routes.",
        StaleTemplate => {
            "Run `cloud-init clean --logs` before turning a VM into a template, and give every clone its own \
             instance-id."
        }
        DiskFull => {
            "Make the root disk larger (rootDisk.size), and check that the image grows its file system."
        }
        RebootedDuringBootstrap => {
            "cloud-init does not resume its commands after a reboot. Move whatever reboots into the image or after \
             the join, and replace the machine unless its Node works."
        }
        CommandFailed => "Mend that command. /var/log/cloud-init-output.log in the guest has all its output.",
        NameNotResolved => DNS,
        DownloadFailed => {
            "Check the URL, and that the machine's gateway, firewall and proxy let the guest reach it."
        }
        PackageInstallFailed => {
            "Check the package's name, and that its repository is set up and updated before the install."
        }
        NodeNameTaken => {
            "Delete the old Node with `kubectl delete node` in the workload cluster, or give this one another name: \
             nodeRegistration.name should be {{ ds.meta_data.local_hostname }}."
        }
        SentinelMissing => {
            "Look for a command that exits early or hides kubeadm's output, and check that the image runs \
             cloud-init's runcmd and scripts_user modules."
        }
        StillRunning => {
            "Look again in a minute. If the last line stays the same, the command that printed it, or the next, hangs."
        }
        BootstrapHung => {
            "Find what the command that printed the last line, or the next one, waits for. If it is only slow, \
             raise timeouts.bootstrap."
        }
        KubeadmNotFound => {
            "Use an image that has kubeadm, kubelet and a container runtime, or install them in preKubeadmCommands."
        }
        KubeadmConfigInvalid => {
            "Mend that setting in the KubeadmConfig, and check that the image's kubeadm matches the Machine's version."
        }
        KubeadmTokenRejected => {
            "The join token is malformed, has expired, or belongs to another cluster. Check that the endpoint is \
             this cluster's alone; a new machine gets a new token."
        }
        KubeadmPreflightFailed => "Mend what the check names, in the image or in preKubeadmCommands.",
        KubeadmImagePullFailed => {
            "Check the guest's DNS, gateway and proxy, and that the registry has images for this Kubernetes version."
        }
        KubeadmEndpointUnreachable => {
            "Check that the control-plane endpoint is up (kube-vip or the load balancer), and that the machine's \
             bridge, VLAN, gateway and DNS lead to it."
        }
        KubeadmCertificatesFailed => {
            "Check the guest's clock, the cluster's CA Secrets and certSANs, and that no other cluster answers at \
             the endpoint."
        }
        KubeadmKubeletFailed => {
            "Read `journalctl -u kubelet` in the guest. The usual causes are a wrong kubeletExtraArgs, swap, and a \
             cgroup driver that differs from the runtime's."
        }
        KubeadmControlPlaneFailed => {
            "Read the control plane's containers in the guest (`crictl ps -a`, `crictl logs`), and check extraArgs \
             and that the endpoint reaches this machine."
        }
        KubeadmEtcdFailed => {
            "Check the health of etcd's members, that control-plane machines reach each other on ports 2379 and \
             2380, and that their disks are fast enough."
        }
        KubeadmFailed => "/var/log/cloud-init-output.log in the guest has all of kubeadm's output.",
        ServiceFailed => "The service retries by itself. If no Node appears, read its journal in the guest.",
        NodeNotJoined => {
            "Read the service's journal in the guest, and check that it reaches the control plane and that its Node \
             has this machine's providerID."
        }
        AgentUnreachable => {
            "If the VM is past booting, open its console: qemu-guest-agent is not installed or enabled, the guest \
             has no DHCP, DNS or package mirror to install it with, or the boot hangs before it starts (a bootcmd, \
             or a wait for the network)."
        }
        AgentBlocked => {
            "Allow guest-file-open, guest-file-read and guest-file-close in the image's agent settings \
             (/etc/sysconfig/qemu-ga in the RHEL family). Until then only the Node can tell."
        }
        AgentForbidden => "Give the token VM.GuestAgent.FileRead (Proxmox VE 9) or VM.Monitor (8) on the VM.",
        AgentFailed => {
            "If this lasts, check whether SELinux or AppArmor confines the agent, and read its journal."
        }
        EvidenceLost => {
            "If the Node works, nothing is wrong. If this VM is a new clone, its template was not cleaned with \
             `cloud-init clean --logs`."
        }
        Other => return None,
    })
}

/// The mend for the first failed preflight check that has a usual one.
pub(super) fn for_preflight(checks: &[&str]) -> Option<&'static str> {
    const MENDS: [(&str, &str); 10] = [
        ("NumCPU]", "Give a control-plane machine at least 2 cores (cpu.cores)."),
        ("Mem]", "Give a control-plane machine at least 2Gi of memory (memory.size)."),
        (
            "CRI]",
            "Install a container runtime in the image, enable it with its CRI plugin on, and check criSocket.",
        ),
        ("Swap]", "Turn swap off in the image, or add `swapoff -a` to preKubeadmCommands."),
        ("ip_forward]", "Set net.ipv4.ip_forward=1 in the image, or with `sysctl -w` in preKubeadmCommands."),
        (
            "bridge-nf-call",
            "Load br_netfilter and set that sysctl to 1, in the image or in preKubeadmCommands.",
        ),
        ("FileExisting-", "Install that program in the image."),
        ("KubeletVersion]", "Use an image whose kubelet matches the Machine's Kubernetes version."),
        (
            "Available--",
            "The image has leftovers at that path. Run `kubeadm reset` before making it a template.",
        ),
        (
            "Port-",
            "Something in the image already listens on that port: stop it, or run `kubeadm reset` there.",
        ),
    ];
    checks.iter().find_map(|check| MENDS.iter().find(|(name, _)| check.contains(name))).map(|(_, mend)| *mend)
}
