//! One of our machines. The controller has watched it from its first boot, so its report is the better one.

use std::path::Path;
use std::time::Duration;

use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, ResourceExt};

use super::{Error, Patient};
use crate::api::conditions::{self, ConditionType, Reason};
use crate::api::report::{Report, Verdict};
use crate::api::{PveMachine, RECORD_ANNOTATION};
use crate::capi;
use crate::vm::Record;

/// The client has no limit of its own.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Machine {
    api: Api<PveMachine>,
    latest: PveMachine,
}

impl Machine {
    /// `name` is a PveMachine's or a Machine's, perhaps with its kind in front as `kubectl -o name` prints it.
    pub async fn find(name: &str, namespace: Option<&str>, kubeconfig: Option<&Path>) -> Result<Self, Error> {
        let name = name.trim().rsplit('/').next().unwrap_or_default();
        if let Some(bad) = [Some(name), namespace].into_iter().flatten().find(|name| !is_object_name(name)) {
            return Err(format!("{bad:?} is not a Kubernetes name").into());
        }
        let or_vmid = if name.parse::<u32>().is_ok() { name } else { "N" };
        let or_vmid = format!("for a VM by its number, use --vmid {or_vmid}");
        let client = connect(kubeconfig)
            .await
            .map_err(|error| format!("no usable kubeconfig ({error}); {or_vmid}"))?;
        let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();

        let api = Api::<PveMachine>::namespaced(client.clone(), &namespace);
        let mut found = ask(api.get_opt(name)).await?;
        if found.is_none()
            && let Some(owner) =
                ask(Api::<capi::Machine>::namespaced(client, &namespace).get_opt(name)).await?
        {
            let reference = &owner.spec.infrastructure_ref;
            let ours = reference.name_of::<PveMachine>();
            let ours = ours.ok_or_else(|| {
                format!("Machine {name} runs on a {}, not a PveMachine; {or_vmid}", reference.kind)
            })?;
            found = ask(api.get_opt(ours)).await?;
        }
        let missing =
            || format!("there is no Machine or PveMachine {name} in the namespace {namespace}; {or_vmid}");
        Ok(Self { api, latest: found.ok_or_else(missing)? })
    }
}

impl Patient for Machine {
    fn title(&self) -> String {
        let mut title =
            format!("PveMachine {}/{}", self.latest.namespace().unwrap_or_default(), self.latest.name_any());
        let vm = self.latest.status.as_ref().and_then(|status| status.vm.as_ref());
        title.extend(vm.map(|vm| format!(", VM {} on {}", vm.id, vm.host)));
        title
    }

    async fn examine(&mut self, _overdue: bool) -> Result<Report, Error> {
        let Some(machine) = ask(self.api.get_opt(&self.latest.name_any())).await? else {
            let message =
                "the machine was deleted; its PveCluster's status.recentFailures may say why".into();
            return Ok(Report { verdict: Verdict::Unknown, message, ..Report::default() });
        };
        self.latest = machine;
        Ok(report_of(&self.latest))
    }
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

async fn connect(kubeconfig: Option<&Path>) -> Result<Client, Error> {
    let config = match kubeconfig {
        Some(path) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default())
                .await?
        }
        None => Config::infer().await?,
    };
    Ok(Client::try_from(config)?)
}

async fn ask<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(PATIENCE, call).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => {
            Err(format!("the management cluster refuses: {}", status.message).into())
        }
        Ok(Err(error)) => Err(format!("the management cluster cannot be reached: {error}").into()),
        Err(_) => Err(format!("the management cluster gave no answer in {} s", PATIENCE.as_secs()).into()),
    }
}

fn is_object_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte))
}
