//! Scripted guests that answer the load balancer's commands as HAProxy's wrapper does.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use pve_sim::{Exec, ExecResult, Script};

/// The state of HAProxy in each such guest, by VMID.
#[derive(Clone, Default)]
pub struct Balancers(Arc<Mutex<BTreeMap<u32, Haproxy>>>);

#[derive(Clone, Default)]
struct Haproxy {
    digest: Option<String>,
    config: String,
    is_broken: bool,
}

impl Balancers {
    pub fn script(&self, script: Script) -> Script {
        let balancers = self.clone();
        script.on_exec(move |exec: &Exec| balancers.run(exec))
    }

    /// The config that the guest was last given.
    pub fn config(&self, vmid: u32) -> String {
        self.0.lock().get(&vmid).map(|haproxy| haproxy.config.clone()).unwrap_or_default()
    }

    pub fn break_down(&self, vmid: u32) {
        self.0.lock().entry(vmid).or_default().is_broken = true;
    }

    fn run(&self, exec: &Exec) -> Option<ExecResult> {
        let mut all = self.0.lock();
        let haproxy = all.entry(exec.vmid).or_default();
        match exec.command.get(1..)? {
            _ if haproxy.is_broken => {
                return Some(ExecResult {
                    exit_code: 1,
                    stdout: String::new(),
                    stderr: "HAProxy does not answer".into(),
                });
            }
            [verb] if verb == "status" => {}
            [verb, digest] if verb == "apply" => {
                haproxy.digest = Some(digest.clone());
                haproxy.config = String::from_utf8_lossy(&exec.input).into_owned();
            }
            _ => return None,
        }
        let stdout = format!("{} 0\n", haproxy.digest.as_deref().unwrap_or("0000000000000000"));
        Some(ExecResult { exit_code: 0, stdout, stderr: String::new() })
    }
}
