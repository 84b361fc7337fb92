//! Checking a load balancer through its guest agent and its port, and giving it its backends.

use std::net::SocketAddr;

use tracing::info;

use crate::{
    controllers::shared::Context,
    datacenter::Datacenter,
    load_balancer::{
        Command, Config, Health, Reply,
        health::{Finding, RunningCommand},
    },
    proxmox::{Client, Result, VmRef},
    vm::Record,
};

pub struct Checker<'a> {
    pub context: &'a Context,
    pub datacenter: &'a Datacenter,
    pub record: &'a Record,
    pub endpoint: SocketAddr,
    pub wanted: &'a Config,
}

impl Checker<'_> {
    /// Starts the command that is due, or follows the one that runs. An error is an outage of Proxmox.
    pub async fn check(&self, health: &mut Health) -> Result<()> {
        let (now, client) = (self.context.now(), &self.datacenter.client);
        let running = match (health.due_command(self.wanted, now), health.running.take()) {
            (_, Some(running)) => Ok(running),
            (Some((command, is_change)), None) => {
                self.start(self.datacenter.prove(self.record).await?, &command, is_change).await
            }
            (None, None) => return Ok(()),
        };
        let wanted = running.as_ref().map_or(self.wanted.digest(), |running| &running.wanted).to_owned();
        let reply = match running {
            Ok(running) => match reply_to(client, &running).await.transpose() {
                Some(reply) => reply,
                None if running.is_overdue(now) => {
                    Ok(Reply::NotServing("the check in the guest hangs".into()))
                }
                None => {
                    health.running = Some(running);
                    return Ok(());
                }
            },
            Err(error) => Err(error),
        };
        let finding = match reply.map(Finding::Replied).or_else(|error| health.explain(error, now))? {
            Finding::Replied(Reply::NotServing(why)) if (self.context.probe_port)(self.endpoint).await => {
                Finding::port_open(&why)
            }
            finding => finding,
        };
        health.note(finding, &wanted, now);
        Ok(())
    }

    async fn start(&self, vm: VmRef, command: &Command, is_change: bool) -> Result<RunningCommand> {
        let argv: Vec<_> = command.argv.iter().map(String::as_str).collect();
        let pid = self.datacenter.client.exec(&vm, &argv, command.input.as_deref()).await?;
        if is_change {
            info!(host = %vm.host, vmid = vm.vmid.0, "giving the load balancer its backends");
        }
        Ok(RunningCommand { vm, pid, since: self.context.now(), wanted: self.wanted.digest().to_owned() })
    }
}

/// The command's reply, or `None` while it runs.
async fn reply_to(client: &Client, command: &RunningCommand) -> Result<Option<Reply>> {
    Ok(client.exec_status(&command.vm, command.pid).await?.map(|end| {
        let code = end.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(-1);
        Reply::read(code, &end.stdout, &end.stderr)
    }))
}
