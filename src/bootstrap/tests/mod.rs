//! Guests that were not recorded, written as cloud-init and kubeadm word things. See also `tests/corpus`.

mod before_boot;
mod causes;
mod first_error;
mod proof;
mod safety;
mod without_node;

use std::collections::BTreeMap;

use futures::executor::block_on;
use serde_json::json;

use super::evidence::File;
use super::*;
use crate::api::report::{Cause, Report, Verdict};

const KUBEADM_DATA: &str = "#cloud-config
runcmd:
  - kubeadm join --config /run/kubeadm/join.yaml && echo success > /run/cluster-api/bootstrap-success.complete
";
const TRAILER: &str = "To see the stack trace of this error execute with --v=5 or higher";
const JOINED: &str = "This node has joined the cluster:";
const PREFLIGHT: &str = "error execution phase preflight: [preflight] Some fatal errors occurred:
\t[ERROR Port-10250]: Port 10250 is in use
To see the stack trace of this error execute with --v=5 or higher";
const COMMANDS_FAILED: &str =
    "('scripts_user', RuntimeError('Runparts: 1 failures (runcmd) in 1 attempted commands'))";

/// The output log of a boot that began on the given hour.
fn boot(hour: u32, early: &str, output: &str) -> String {
    let stamp = |second| format!("at Fri, 25 Dec 2026 {hour:02}:00:{second} +0000.");
    format!(
        "Cloud-init v. 24.4 running 'init-local' {} Up 10.00 seconds.\n{early}\n\
         Cloud-init v. 24.4 running 'modules:final' {} Up 20.00 seconds.\n{output}\n\
         Cloud-init v. 24.4 finished {} Datasource DataSourceNoCloud.  Up 50.00 seconds\n",
        stamp(10),
        stamp(20),
        stamp(50)
    )
}

fn warning(text: &str) -> String {
    format!("2026-12-25 05:00:15,000 - util.py[WARNING]: {text}")
}

#[derive(Clone, Default)]
struct Fake(BTreeMap<&'static str, Result<Vec<u8>, GuestError>>);

impl Guest for Fake {
    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, GuestError> {
        self.0.get(path).cloned().transpose()
    }
}

impl Fake {
    /// A first boot, at five o'clock, that has ended without a sentinel.
    fn finished(output: &str) -> Self {
        Self::default()
            .errors(&[])
            .with(File::Status, r#"{"v1": {"stage": null}}"#)
            .with(File::Log, boot(5, "", output))
            .with(File::Semaphore, "158: 1798174821.5")
            .with(File::InstanceId, "ours\n")
            .with(File::Uptime, "55.00 1.00\n")
    }

    fn running(output: &str) -> Self {
        let log = boot(5, "", output);
        Self::finished("")
            .without(File::Result)
            .with(File::Status, r#"{"v1": {"stage": "modules-final"}}"#)
            .with(File::Log, &log[..log.rfind("Cloud-init v.").unwrap()])
    }

    /// The commands ran at five, and the guest was booted again at six.
    fn rebooted(output: &str) -> Self {
        Self::finished("").with(File::Log, boot(5, "", output) + &boot(6, "", ""))
    }

    fn errors(self, errors: &[&str]) -> Self {
        self.with(
            File::Result,
            json!({"v1": {"datasource": "DataSourceNoCloud", "errors": errors}}).to_string(),
        )
    }

    fn with(mut self, file: File, content: impl AsRef<[u8]>) -> Self {
        self.0.insert(file.path(), Ok(content.as_ref().to_vec()));
        self
    }

    fn without(mut self, file: File) -> Self {
        self.0.remove(file.path());
        self
    }

    fn failing(mut self, file: File, error: GuestError) -> Self {
        self.0.insert(file.path(), Err(error));
        self
    }

    fn report(&self) -> Report {
        self.report_on(KUBEADM_DATA, |_| {})
    }

    /// Empty `data` stands for data that is not known.
    fn report_on(&self, data: &str, adjust: impl FnOnce(&mut Subject<'_>)) -> Report {
        report(self, data, adjust)
    }
}

fn report(guest: &impl Guest, data: &str, adjust: impl FnOnce(&mut Subject<'_>)) -> Report {
    let payload = &if data.is_empty() { Payload::unknown() } else { Payload::new(data.as_bytes()) };
    let witness = &Witness::default();
    let mut subject = Subject {
        payload,
        witness,
        instance_id: None,
        node_joined: false,
        overdue: false,
        running_for: None,
    };
    adjust(&mut subject);
    judge(&block_on(gather(guest, &subject, Depth::Thorough)), &subject).report
}

#[track_caller]
fn expect(report: Report, verdict: Verdict, cause: impl Into<Option<Cause>>, words: &str) {
    assert_eq!((report.verdict, report.cause), (verdict, cause.into()), "{report:#?}");
    assert!(report.message.contains(words), "no {words:?} in {report:#?}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut zipped = Vec::new();
    std::io::copy(&mut flate2::read::GzEncoder::new(bytes, flate2::Compression::fast()), &mut zipped)
        .unwrap();
    zipped
}
