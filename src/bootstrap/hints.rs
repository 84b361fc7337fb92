//! What to do about each cause. `docs/failures.md` says more.

use crate::api::report::Cause;

pub(super) const IGNITION: &str = "Ignition data needs an image built for Proxmox, such as Flatcar's proxmoxve \
    image. If it is one, read `journalctl -u kubeadm` in the guest, or its console.";
pub(super) const TALOS: &str = "Use Talos's nocloud image, and read the VM's console or `talosctl dmesg`.";
pub(super) const WINDOWS: &str = "Check that cloudbase-init has the NoCloud service and the user-data plugin on, and read its log in the guest.";

pub(super) const MISSING_KEY: &str = "cloud-init renders a key that the seed lacks as CI_MISSING_JINJA_VAR/<key>. \
    Use one that it has, such as ds.meta_data.local_hostname.";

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
