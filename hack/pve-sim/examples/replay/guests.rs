//! The guests of a transcript's VMs. One has no operating system unless the world or a note says so.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use pve_sim::{Boot, ExecResult, Guest, Script, Sim};
use serde_json::Value;

use crate::transcript::Scene;
use crate::varying::regex;

/// The VMs whose guest has booted.
pub type Booted = Arc<Mutex<BTreeSet<u32>>>;

/// The programs that a guest has. They are not run, and end at once without output.
const PROGRAMS: [&str; 6] = ["sh", "bash", "sleep", "kill", "echo", "false"];

struct Switched {
    vmid: u32,
    booted: Booted,
    linux: Arc<dyn Guest>,
}

impl Guest for Switched {
    fn power_on(&self, boot: &Boot) {
        self.linux.power_on(boot);
    }

    fn power_off(&self) {
        self.linux.power_off();
    }

    fn agent(&self, request: Value) -> BoxFuture<'_, Option<Value>> {
        if self.obeys_shutdown() { self.linux.agent(request) } else { Box::pin(async { None }) }
    }

    fn obeys_shutdown(&self) -> bool {
        self.booted.lock().contains(&self.vmid)
    }
}

/// A Linux guest with the files that `description` names.
fn linux(description: &str) -> Arc<dyn Guest> {
    let mut script = Script::default().on_exec(|exec| {
        PROGRAMS.contains(&exec.command.first()?.rsplit('/').next()?).then(ExecResult::default)
    });
    script.files.insert("/run/cluster-api/bootstrap-success.complete".into(), "success\n".into());
    for found in regex(r#"(/\S+) (?:holds ("(?:[^"\\]|\\.)*")|is empty)"#).captures_iter(description) {
        let content = found.get(2).and_then(|quoted| serde_json::from_str(quoted.as_str()).ok());
        script.files.insert(found[1].into(), content.unwrap_or_default());
    }
    script.guest()
}

pub fn install(sim: &Sim, scene: &Scene) -> Booted {
    let with_agent = scene.guests.iter().filter(|(_, description)| description.contains("with qemu-ga"));
    let booted = Booted::new(Mutex::new(with_agent.map(|(vmid, _)| *vmid).collect()));
    let (descriptions, shared) = (scene.guests.clone(), booted.clone());
    sim.set_guests(move |&Boot { vmid, .. }| {
        let linux = linux(descriptions.get(&vmid).map_or("", String::as_str));
        Arc::new(Switched { vmid, booted: shared.clone(), linux })
    });
    booted
}
