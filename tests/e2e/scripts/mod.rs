//! The shell scripts that guests run, in the cases that a healthy real guest never meets.

mod network_files;
mod network_hook;
mod template;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

/// An empty `/etc`, `/run` and `/var/log`, a network of its own, and stand-ins for chosen programs.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        for folder in ["/bin", "/etc", "/run", "/var/log"] {
            fs::create_dir_all(sandbox.path(folder)).unwrap();
        }
        sandbox.write("/run/calls", "");
        sandbox
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    fn write(&self, path: &str, content: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// Puts a script in the place of `program`. Each call of it is a line of `/run/calls`.
    fn stand_in(&self, program: &str, script: &str) {
        let script = format!("#!/bin/sh\necho {program} \"$*\" >>/run/calls\n{script}\n");
        self.write(&format!("/bin/{program}"), &script);
    }

    fn run(&self, script: &str) -> Output {
        let enter = r#"for folder in /etc /run /var/log; do mount -n --bind ".$folder" "$folder"; done
            PATH=$PWD/bin:/usr/sbin:/usr/bin:/sbin:/bin exec sh -c "$1""#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "--net", "sh", "-ec", enter, "sandbox", script]);
        unshare.current_dir(self.0.path()).output().unwrap()
    }

    /// What `script` prints. It must succeed.
    fn output(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}
