//! Background tasks: their records, and the workers that run them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::FutureExt as _;
use futures::future::{AbortHandle, Abortable};

use crate::error::{ApiError, ApiResult};
use crate::locks::Guard;
use crate::sim::{detach, pass};
use crate::{Actor, Fault, Gate, Sim, Version};

const FIRST_PID: usize = 0x1000;
/// The owner of the tasks that Proxmox starts by itself.
pub(crate) const ROOT: &str = "root@pam";
pub(crate) const DIED: &str = "unexpected status";

pub(crate) struct Task {
    pub upid: String,
    pub pid: usize,
    pub host: String,
    pub kind: &'static str,
    pub id: String,
    pub token: String,
    pub started: i64,
    /// The exit status and the time.
    pub ended: Option<(String, i64)>,
    pub log: Vec<String>,
    pub interrupt: Gate,
    done: Gate,
    kill: AbortHandle,
}

#[derive(Default)]
pub(crate) struct Tasks {
    all: Vec<Task>,
    running: BTreeSet<usize>,
}

impl Tasks {
    pub fn all(&self) -> &[Task] {
        &self.all
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = &Task> {
        self.running.iter().map(|index| &self.all[*index])
    }

    pub fn find(&self, upid: &str) -> Option<&Task> {
        let pid = usize::from_str_radix(upid.split(':').nth(2)?, 16).ok()?;
        self.all.get(pid.checked_sub(FIRST_PID)?).filter(|task| task.upid == upid)
    }

    pub fn kill_all_on(&mut self, host: &str, now: i64) {
        let doomed: Vec<_> = self.running().filter(|task| task.host == host).map(|task| task.pid).collect();
        doomed.into_iter().for_each(|pid| self.kill(pid, now));
    }

    fn kill(&mut self, pid: usize, now: i64) {
        self.all[pid - FIRST_PID].kill.abort();
        self.end(pid, DIED.into(), now);
    }

    fn finish(&mut self, pid: usize, result: ApiResult<()>, now: i64) {
        let log = &mut self.all[pid - FIRST_PID].log;
        let warnings = log.iter().filter(|line| line.starts_with("WARN: ")).count();
        let status = match &result {
            Ok(()) if warnings == 0 => "OK".to_owned(),
            Ok(()) => format!("WARNINGS: {warnings}"),
            Err(error) => error.text(),
        };
        log.extend(result.as_ref().err().into_iter().flat_map(|error| error.output.clone()));
        log.push(format!("TASK {}{status}", if result.is_ok() { "" } else { "ERROR: " }));
        self.end(pid, status, now);
    }

    fn end(&mut self, pid: usize, status: String, now: i64) {
        if self.running.remove(&(pid - FIRST_PID)) {
            let task = &mut self.all[pid - FIRST_PID];
            task.ended = Some((status, now));
            task.done.release();
        }
    }
}

pub(crate) fn is_success(exit_status: &str) -> bool {
    exit_status == "OK" || exit_status.starts_with("WARNINGS: ")
}

/// What a task is started with.
pub(crate) struct Launch {
    pub host: String,
    pub kind: &'static str,
    pub id: String,
    pub token: String,
    pub fault: Option<Fault>,
}

impl Launch {
    pub fn as_root(host: &str, kind: &'static str, vmid: u32) -> Self {
        Self { host: host.into(), kind, id: vmid.to_string(), token: ROOT.into(), fault: None }
    }
}

pub(crate) struct Worker {
    pub sim: Sim,
    pub actor: Actor,
    pid: usize,
    fault: Option<Fault>,
    interrupt: Gate,
}

impl Worker {
    pub fn log(&self, text: impl AsRef<str>) {
        self.sim.state().tasks.all[self.pid - FIRST_PID]
            .log
            .extend(text.as_ref().split('\n').map(Into::into));
    }

    /// Logs a line that Proxmox prints from 9.2 on.
    pub fn log_if_recent(&self, text: impl AsRef<str>) {
        if self.sim.version() == Version::V9 {
            self.log(text);
        }
    }

    /// Takes a VM's file lock, and says so in the log if it has to wait.
    pub async fn lock_config(&self, host: &str, vmid: u32) -> ApiResult<Guard> {
        let mut lock = std::pin::pin!(self.sim.lock_config(host, vmid));
        if let Some(guard) = tokio::task::coop::unconstrained(lock.as_mut()).now_or_never() {
            return guard;
        }
        self.log("trying to acquire lock...");
        lock.await.inspect(|_| self.log(" OK"))
    }

    /// The slow part of a task. An injected fault strikes in its middle, and an abort anywhere in it.
    pub async fn work(&self, time: Duration) -> ApiResult<()> {
        let work = async {
            pass(time / 2).await;
            self.suffer_fault().await?;
            pass(time / 2).await;
            Ok(())
        };
        tokio::select! {
            biased;
            () = self.interrupt.released() => Err(ApiError::failed("received interrupt")),
            result = work => result,
        }
    }

    async fn suffer_fault(&self) -> ApiResult<()> {
        match &self.fault {
            Some(Fault::FailTask(text)) => return Err(ApiError::failed(text)),
            Some(Fault::FailTaskAfter { output, error }) => {
                return Err(ApiError::failed(error).after(output.lines().map(Into::into)));
            }
            Some(Fault::WarnTask(text)) => self.log(format!("WARN: {text}")),
            Some(Fault::HoldTask(gate)) => gate.hold().await,
            Some(Fault::KillTask) => {
                let now = self.sim.state().unix_time();
                self.sim.state().tasks.kill(self.pid, now);
                std::future::pending().await
            }
            _ => {}
        }
        Ok(())
    }
}

impl Sim {
    /// Starts a task and returns its UPID.
    pub(crate) fn fork<F>(&self, launch: Launch, body: impl FnOnce(Worker) -> F) -> String
    where
        F: Future<Output = ApiResult<()>> + Send + 'static,
    {
        let Launch { host, kind, id, token, fault } = launch;
        let (kill, killed) = AbortHandle::new_pair();
        let interrupt = Gate::new();
        let actor = if token == ROOT { Actor::Operator } else { Actor::Token(token.clone()) };

        let mut state = self.state();
        let (index, started) = (state.tasks.all.len(), state.unix_time());
        let pid = FIRST_PID + index;
        let upid = format!("UPID:{host}:{pid:08X}:{pid:08X}:{started:08X}:{kind}:{id}:{token}:");
        state.tasks.running.insert(index);
        state.tasks.all.push(Task {
            upid: upid.clone(),
            pid,
            host,
            kind,
            id,
            token,
            started,
            ended: None,
            log: Vec::new(),
            interrupt: interrupt.clone(),
            done: Gate::new(),
            kill,
        });
        drop(state);

        let sim = self.clone();
        let body = Abortable::new(body(Worker { sim: sim.clone(), actor, pid, fault, interrupt }), killed);
        drop(detach(async move {
            if let Ok(result) = body.await {
                let now = sim.state().unix_time();
                sim.state().tasks.finish(pid, result, now);
            }
        }));
        upid
    }

    /// The exit status, if the task ends within `time`.
    pub(crate) async fn await_task(&self, upid: &str, time: Duration) -> Option<String> {
        let done = self.state().tasks.find(upid)?.done.clone();
        tokio::time::timeout(time, done.released()).await.ok()?;
        self.state().tasks.find(upid)?.ended.clone().map(|(status, _)| status)
    }
}
