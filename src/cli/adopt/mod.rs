//! `capve adopt`: takes a live cluster over from the IONOS provider, by the plans of [`crate::adopt`].

mod act;
mod read;
mod rehearse;
mod text;

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use jiff::Timestamp;

use self::{
    act::Outcome,
    read::{Proxmox, Reader},
};
use super::{
    ask::{Stop, say},
    management::{Management, object_name},
    store::Store,
};
use crate::{
    adopt::{Action, Goal, Objects, Plan, Refusals, Step, Vms},
    api::{conditions::one_line, units::Span},
};

/// A run needs a handful of plans. Far more mean that something undoes its steps.
const MAX_PLANS: usize = 30;

/// Take a live cluster over from the IONOS provider (CAPMOX), with no VM rebuilt
#[derive(clap::Args)]
#[command(after_help = "\
It checks first, and saves the old objects to a file. It may be interrupted at any time: run it again to go on.

Examples:
  capve adopt demo --dry-run > demo.yaml    print the plan, and the objects for Git
  capve adopt demo
  capve adopt demo --finish                 later, when all is well

Exit status: 0 done, 1 refused or stopped by --steps, 2 could not run.")]
pub struct Args {
    /// The cluster's name
    cluster: String,
    /// Print the plan and the new objects, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Give the cluster back to CAPMOX, from any point of an adoption
    #[arg(long, conflicts_with = "finish")]
    undo: bool,
    /// Remove CAPMOX's objects for good; after this there is no undo
    #[arg(long)]
    finish: bool,
    /// The Secret in the cluster's namespace that capve is to use [default: CAPMOX's credentialsRef, else the one
    /// given at capve's install]
    #[arg(long, value_name = "SECRET")]
    credentials: Option<String>,
    /// Where to save the old objects [default: CLUSTER-capmox-TIME.yaml]
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Stop after this many writes
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// How long to wait for the controllers, each time
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = |text: &str| Span(text.into()).duration())]
    timeout: Duration,
    #[command(flatten)]
    management: Management,
}

/// One run of the command.
struct Run<'a> {
    args: &'a Args,
    goal: Goal,
    reader: Reader,
    proxmox: Option<Proxmox>,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        Box::pin(self.hand_over()).await.unwrap_or_else(Stop::report)
    }

    async fn hand_over(&self) -> Result<ExitCode, Stop> {
        let goal = match (self.undo, self.finish) {
            (true, _) => Goal::Undo,
            (_, true) => Goal::Finish,
            _ => Goal::Adopt,
        };
        let name = object_name(&self.cluster.to_lowercase())?.to_owned();
        let secret = self
            .credentials
            .as_ref()
            .map(|it| object_name(&it.to_lowercase()).map(str::to_owned))
            .transpose()?;
        let reader = Reader::new(Store::new(self.management.connect().await?), &name, secret).await?;
        let mut run = Run { args: self, goal, reader, proxmox: None };

        let (objects, plan) = run.plan(true).await?;
        let plan = match plan {
            Ok(plan) => plan,
            Err(refusals) => return Ok(refuse(&objects, &refusals)),
        };
        if self.dry_run {
            return Ok(super::print(&text::dry_run(&plan)?));
        }
        plan.remarks.iter().for_each(|remark| say(format_args!("Note: {}.", text::line(remark))));
        if goal == Goal::Adopt && objects.handover().is_none() && !objects.is_adopted() {
            self.save(&objects)?;
        }
        run.carry_out(plan).await
    }

    fn save(&self, objects: &Objects) -> Result<(), Stop> {
        let time = Timestamp::now().strftime("%Y%m%d-%H%M%S");
        let path =
            self.save.clone().unwrap_or_else(|| format!("{}-capmox-{time}.yaml", objects.name()).into());
        let yaml = text::yaml(objects.before_adoption().iter().map(|object| object.for_saving()))?;
        // A temporary file is its owner's alone, as this must be: a bootstrap config may hold secrets.
        let write = || -> std::io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(".".as_ref()))?;
            file.write_all(yaml.as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(&path).map(drop).map_err(|error| error.error)
        };
        write().map_err(|error| {
            format!("cannot save the old objects to {}: {error}; give --save", path.display())
        })?;
        say(format_args!("Saved the old objects to {}.", path.display()));
        Ok(())
    }
}

impl Run<'_> {
    /// Reads everything anew, and plans what is left. The `first` plan of a handover is also rehearsed.
    async fn plan(&mut self, first: bool) -> Result<(Objects, Result<Plan, Refusals>), Stop> {
        let (objects, is_adoption) = (self.reader.objects().await?, self.goal == Goal::Adopt);
        let needs_vms = self.goal.needs_vms(&objects);
        if needs_vms && self.proxmox.is_none() {
            self.proxmox = Some(Proxmox::connect(self.reader.credentials(&objects).await?).await?);
        }
        let (vms, inventory) = match self.proxmox.as_mut().filter(|_| needs_vms) {
            Some(proxmox) => {
                proxmox.vms(&objects, is_adoption).await.map(|(vms, inventory)| (vms, Some(inventory)))?
            }
            None => (Vms::new(), None),
        };
        let mut plan = match self.goal.plan(&objects, &vms) {
            Ok(plan) if first && objects.handover().is_none() => plan,
            other => return Ok((objects, other)),
        };
        let mut refusals = rehearse::writes(&self.reader, &plan).await;
        if let Some((proxmox, inventory)) = self.proxmox.as_ref().zip(inventory).filter(|_| is_adoption) {
            refusals.extend(rehearse::new_machines(proxmox, &inventory, &mut plan).await?);
            refusals.extend(rehearse::vlans(proxmox, &inventory, (&objects, &vms), &plan).await?);
        }
        Ok((objects, if refusals.is_empty() { Ok(plan) } else { Err(refusals) }))
    }

    async fn carry_out(&mut self, mut plan: Plan) -> Result<ExitCode, Stop> {
        let mut writes_left = self.args.steps.unwrap_or(usize::MAX);
        for _ in 0..MAX_PLANS {
            if plan.steps.is_empty() {
                say(text::ending(self.goal, &self.reader.objects().await?));
                return Ok(ExitCode::SUCCESS);
            }
            for step in &plan.steps {
                let is_wait = matches!(step.action, Action::Wait(_));
                if writes_left == 0 && !is_wait {
                    say(format_args!("Stopped before \"{}\". {}", text::line(&step.text), text::GO_ON));
                    return Ok(ExitCode::FAILURE);
                }
                let failed = |why| format!("\"{}\" failed: {why}. {}", text::line(&step.text), text::GO_ON);
                match self.take(step).await.map_err(failed)? {
                    Outcome::Done if !is_wait => writes_left -= 1,
                    _ => break,
                }
            }
            plan = match self.plan(false).await? {
                (_, Ok(plan)) => plan,
                (objects, Err(refusals)) => return Ok(refuse(&objects, &refusals)),
            };
        }
        Err(format!("something keeps changing the objects back, as GitOps does: suspend it. {}", text::GO_ON)
            .into())
    }

    async fn take(&self, step: &Step) -> Result<Outcome, Stop> {
        let outcome = match (&step.action, &self.proxmox) {
            (Action::Wait(wait), _) => {
                say(text::line(&step.text));
                return act::wait(&self.reader, *wait, self.args.timeout).await.map(|()| Outcome::Done);
            }
            (Action::SetNotes(vm, notes), Some(proxmox)) => {
                act::set_notes(&proxmox.client, vm, notes, self.args.timeout).await?
            }
            (action, _) => act::write(&self.reader.store, action, false).await?,
        };
        if matches!(outcome, Outcome::Done) {
            say(text::line(&step.text));
        }
        Ok(outcome)
    }
}

fn refuse(objects: &Objects, refusals: &Refusals) -> ExitCode {
    say(format_args!("capve: refused for the cluster {}:", one_line(objects.name())));
    refusals.iter().for_each(|refusal| say(format_args!("  - {}", text::line(refusal))));
    say(if objects.handover().is_some() {
        format!("The cluster is paused. {}", text::GO_ON)
    } else if objects.new_cluster().is_some() && !objects.is_adopted() {
        "CAPMOX still has the cluster. Nothing uses its PveCluster yet, and --undo removes that.".into()
    } else {
        "The cluster is as it was.".into()
    });
    ExitCode::FAILURE
}
