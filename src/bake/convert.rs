//! From a builder VM whose guest has run its data to a template.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use tokio::time::{sleep, timeout};

use super::{Failure, Template, builder::Builder, catalog::Catalog};
use crate::{
    api::{
        Reason, State,
        report::{Report, Verdict},
        units::show_duration,
    },
    blueprint::{SEAL_LOG, SEAL_STATUS},
    bootstrap::Payload,
    proxmox::{self, Client, Error, ErrorKind, Params, Power, TaskState, Upid, VmConfig, VmRef},
    vm::{ownership::Marker, record::attached_seed, spec::hardware::EMPTY_CD},
};

const TASK_DEADLINE: Duration = Duration::from_secs(5 * 60);
const POLL_EVERY: Duration = Duration::from_millis(500);
const SHUTDOWN_SECONDS: u64 = 120;
const LOG_LINES: usize = 10;

impl Builder<'_> {
    pub async fn await_seal(&self) -> Result<(), Failure> {
        let (client, at) = (&self.baker.datacenter.client, &self.baker.datacenter.prove(&self.record).await?);
        let read = async |path| {
            let file = client.read_file(at, path).await.ok()??;
            Some(String::from_utf8_lossy(&file.bytes).into_owned())
        };
        let status = timeout(self.job.timeout, async {
            loop {
                match read(SEAL_STATUS).await {
                    Some(status) => break status,
                    None => sleep(POLL_EVERY).await,
                }
            }
        });
        let message = match status.await {
            Ok(status) if status.trim() == "0" => return Ok(()),
            Ok(_) => "the guest could not be sealed".to_owned(),
            Err(_) => format!("the guest was not sealed within {}", show_duration(self.job.timeout)),
        };
        let (log, payload) = (read(SEAL_LOG).await, Payload::new(self.job.cluster.bake_data().as_bytes()));
        let mut log: Vec<_> =
            log.unwrap_or_default().lines().rev().take(LOG_LINES).map(|line| payload.redact(line)).collect();
        log.reverse();
        let report = Report { verdict: Verdict::Failed, message, log, ..Report::default() };
        Err(Failure::Guest(State::new(Reason::BootstrapFailed, &report.message), Box::new(report)))
    }

    /// The template gets its name last, so that no machine is cloned from one that is half made.
    pub async fn convert(&self) -> Result<VmRef, Failure> {
        let (datacenter, client) = (&self.baker.datacenter, &self.baker.datacenter.client);
        let at = datacenter.prove(&self.record).await?;
        let shutdown = await_task(client, Some(client.power(&at, Power::Shutdown(SHUTDOWN_SECONDS)).await?));
        self.cancel.run_until_cancelled(shutdown).await.ok_or(Failure::Cancelled)??;
        // Machines refuse a name that fits two templates on one host, and another bake may have got there first.
        let on_host =
            || async { Catalog::of_templates(client, &client.inventory().await?, Some(&at.host)).await };
        let catalog = through_outage(on_host).await?;
        if let Some(twin) = catalog.copies_of(self.name).map_err(Failure::Proxmox)?.first() {
            return Ok(twin.at.clone());
        }
        let at = datacenter.prove(&self.record).await?;
        let (notes, config) = (self.notes(&at), client.config(&at).await?);
        await_task(client, client.configure(&at, &self.stripped(&at, &config, &notes)).await?).await?;
        let finish = async {
            await_task(client, client.make_template(&at).await?).await?;
            let changes = [("name".into(), self.name.into()), ("description".into(), notes)];
            await_task(client, client.configure(&at, &changes.into()).await?).await
        };
        if let Err(mut error) = finish.await {
            // The planner removes a VM, and leaves every template alone.
            let removal = through_outage(|| Template::remove(client, &at, self.name)).await;
            if removal.is_err() && client.config(&at).await.map_or(true, |config| config.flag("template")) {
                error.message += &format!(". If {at} is left as a template, `capve bake --prune` removes it");
            }
            return Err(error.into());
        }
        Ok(at)
    }

    fn notes(&self, at: &VmRef) -> String {
        let version = &self.job.cluster.kubernetes_version;
        let marker = Template::marker(at.vmid, self.name, version);
        format!(
            "Kubernetes {version}, made by `capve bake`, which knows this template by the next line.\n\n{marker}"
        )
    }

    /// The changes that take from the VM what a clone should not inherit. It keeps its marker until it is a template.
    fn stripped(&self, at: &VmRef, config: &VmConfig, notes: &str) -> Params {
        let uuid = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
        let mut changes = Params::from([
            ("description".into(), Marker::new(&self.record, at.vmid, true).below(notes)),
            ("onboot".into(), "0".into()),
            ("smbios1".into(), format!("uuid={uuid}")),
            // Clusters on other VLANs use the template too.
            ("net0".into(), config.properties("net0").without("tag").to_string()),
        ]);
        changes.extend(attached_seed(config, self.record.uuid).map(|(drive, _)| (drive, EMPTY_CD.into())));
        changes.extend(config.get("digest").map(|digest| ("digest".into(), digest.into())));
        changes
    }
}

/// Tries again for half a minute while Proxmox cannot be reached.
async fn through_outage<T, F: Future<Output = proxmox::Result<T>>>(
    call: impl FnMut() -> F,
) -> proxmox::Result<T> {
    call.retry(ConstantBuilder::new().with_max_times(30)).when(Error::is_outage).await
}

/// Waits for the task, if the call has started one.
pub(super) async fn await_task(client: &Client, task: Option<Upid>) -> proxmox::Result<()> {
    let Some(task) = task else { return Ok(()) };
    let end = async {
        loop {
            match through_outage(|| client.task(&task)).await? {
                TaskState::Running => sleep(POLL_EVERY).await,
                TaskState::Succeeded { .. } => break Ok(()),
                TaskState::Failed(error) => break Err(error),
                TaskState::Forgotten => {
                    break Err(Error::new(
                        ErrorKind::Other,
                        format!("Proxmox no longer knows the task {task}"),
                    ));
                }
            }
        }
    };
    let overdue =
        || Error::new(ErrorKind::Other, format!("the task {task} does not end; see its log in Proxmox"));
    timeout(TASK_DEADLINE, end).await.map_err(|_| overdue())?
}
