//! From `VM_SSH_KEYS`, through clusterctl and the guest's script, to `authorized_keys`.

use super::Sandbox;
use crate::substitution::generate;

fn guest(flavor: &str, script: &str, keys: &str) -> Sandbox {
    let (sandbox, generated) = (Sandbox::new(), generate(flavor, &[("VM_SSH_KEYS", keys)]));
    sandbox.write("/run/add", &generated.file(script));
    sandbox.write("/etc/capve/ssh-keys", &generated.file("/etc/capve/ssh-keys"));
    sandbox
}

fn authorized(keys: &str) -> Vec<String> {
    let run = "mount -n -t tmpfs none /root && /run/add root && cat /root/.ssh/authorized_keys";
    guest("", "/usr/local/sbin/add-ssh-keys.sh", keys)
        .output(run)
        .trim()
        .split('\n')
        .map(Into::into)
        .collect()
}

#[test]
fn comments_and_options_arrive_as_typed() {
    let keys = [
        r#"ssh-ed25519 AAAA Bob's laptop: #1, [old] {x} "y" HOME\bob $(id)"#,
        r#"from="192.0.2.1,192.0.2.2",no-pty ssh-rsa AAAAB a, b"#,
        "ecdsa-sha2-nistp256 AAAAC [x]",
    ];
    assert_eq!(authorized(&keys.join("\n")), keys);
    let with_crlf = format!("  {}\r\n\r\n# ssh-rsa AAAAD revoked\r\n", keys.join("\r\n"));
    assert_eq!(authorized(&with_crlf), keys);
}

#[test]
fn keys_may_also_be_a_list_on_one_line() {
    for list in [
        "ssh-rsa AAAA a@b, sk-ssh-ed25519@openssh.com AAAAB",
        r#""ssh-rsa AAAA a@b","sk-ssh-ed25519@openssh.com AAAAB""#,
        "['ssh-rsa AAAA a@b', 'sk-ssh-ed25519@openssh.com AAAAB']",
    ] {
        assert_eq!(authorized(list), ["ssh-rsa AAAA a@b", "sk-ssh-ed25519@openssh.com AAAAB"], "{list}");
    }
}

#[test]
fn flatcar_gets_them_through_its_own_tool() {
    let sandbox = guest("flatcar", "/opt/bin/add-ssh-keys.sh", "ssh-rsa AAAA a: b");
    sandbox.stand_in("update-ssh-keys", "cat >>/run/calls");
    sandbox.output("/run/add core");
    assert_eq!(sandbox.read("/run/calls"), "update-ssh-keys -u core -a capve\nssh-rsa AAAA a: b\n");
}
