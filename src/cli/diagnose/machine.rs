//! One of our machines. The controller has watched it from its first boot, so its report is the better one.

use kube::{Api, Client, ResourceExt};

use super::{Error, Patient, gone};
use crate::api::conditions::{self, ConditionType, Reason};
use crate::api::report::{Report, Verdict};
use crate::api::{PveMachine, RECORD_ANNOTATION};
use crate::capi;
use crate::cli::management::{Management, ask, object_name};
use crate::vm::Record;

pub(super) struct Machine {
    client: Client,
    /// The PveMachine's name, if that is known.
    name: String,
    /// The PveMachine as it was last seen.
    latest: Option<PveMachine>,
}

impl Machine {
    /// `argument` names a PveMachine or a Machine.
    pub async fn find(argument: &str, management: &Management) -> Result<Self, Error> {
        let mut name = object_name(argument)?.to_owned();
        let client = management.connect().await.map_err(|error| format!("{error}; {}", or_vmid(&name)))?;
        let latest = ask(Api::<PveMachine>::default_namespaced(client.clone()).get_opt(&name)).await?;
        if latest.is_none()
            && let Some(owner) =
                ask(Api::<capi::Machine>::default_namespaced(client.clone()).get_opt(&name)).await?
        {
            let reference = &owner.spec.infrastructure_ref;
            let ours = reference.name_of::<PveMachine>().ok_or_else(|| {
                let kind = conditions::one_line(&reference.kind);
                format!("Machine {name} runs on a {kind}, not a PveMachine; {}", or_vmid(&name))
            })?;
            name = object_name(ours)?.to_owned();
        }
        Ok(Self { client, name, latest })
    }
}

impl Patient for Machine {
    fn title(&self) -> String {
        let mut title = format!("PveMachine {}/{}", self.client.default_namespace(), self.name);
        let vm = self.latest.as_ref().and_then(|machine| machine.status.as_ref()?.vm.as_ref());
        title.extend(vm.map(|vm| format!(", VM {} on {}", vm.id, vm.host)));
        title
    }

    async fn examine(&mut self, _overdue: bool) -> Result<Report, Error> {
        let Self { client, name, latest } = self;
        if let Some(machine) = ask(Api::default_namespaced(client.clone()).get_opt(name)).await? {
            return Ok(report_of(latest.insert(machine)));
        }
        let why = match gone::report(&Api::default_namespaced(client.clone()), name).await {
            Ok(Some(report)) => return Ok(report),
            Ok(None) => "no PveCluster lists a failure of it".into(),
            Err(error) => format!("the PveClusters' recent failures cannot be read: {error}"),
        };
        if latest.is_some() {
            let message = format!("the machine was deleted, and {why}");
            return Ok(Report { verdict: Verdict::Unknown, message, ..Report::default() });
        }
        let namespace = client.default_namespace();
        Err(format!(
            "there is no Machine or PveMachine {name} in the namespace {namespace}, and {why}; {}",
            or_vmid(name)
        )
        .into())
    }
}

fn or_vmid(name: &str) -> String {
    format!("for a VM by its number, use --vmid {}", if name.parse::<u32>().is_ok() { name } else { "N" })
}

/// The stored report. Until that is final, `Ready` may know of trouble that the guest cannot show.
fn report_of(machine: &PveMachine) -> Report {
    let status = machine.status.clone().unwrap_or_default();
    let ready = conditions::find(&status.conditions, ConditionType::Ready);
    let reason = ready.and_then(|ready| ready.reason.parse::<Reason>().ok());
    let state =
        ready.map(|ready| if ready.message.is_empty() { &ready.reason } else { &ready.message }).cloned();
    // A move drops the status, and a paused machine does not get it back.
    let owner = format!("{}/{}", machine.namespace().unwrap_or_default(), machine.name_any());
    let annotation = machine.annotations().get(RECORD_ANNOTATION).map(String::as_str);
    let record = Record::load(&owner, annotation, None).ok().flatten();
    match status.bootstrap.or_else(|| record?.boot()?.report.clone()) {
        Some(report) if report.verdict.is_final() => report,
        Some(mut report) => {
            let adds = reason.is_some_and(|reason| reason.is_trouble() || reason.is_true());
            report.warnings.extend(state.filter(|state| adds && !state.contains(&report.message)));
            report
        }
        None => Report {
            verdict: if reason.is_some_and(Reason::is_true) { Verdict::Unknown } else { Verdict::Pending },
            message: state
                .unwrap_or_else(|| "the controller has not reported on this machine; is it running?".into()),
            ..Report::default()
        },
    }
}
