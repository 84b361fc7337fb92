//! Creating a VM. Unlike a clone, it claims its id in the request.

use std::time::Duration;

use serde_json::Value;

use super::request::Request;
use super::{clone, config, power};
use crate::error::{ApiError, ApiResult, fail};
use crate::locks::Mode;
use crate::model::{Config, State, normalize_tags};
use crate::tasks::Worker;
use crate::{Settings, Version};

const LOCK_WAIT: Duration = Duration::from_secs(5);

pub(super) async fn create(request: Request) -> ApiResult<Value> {
    let (sim, host, vmid) = (request.sim.clone(), request.host(), request.vmid());
    let mut options = config::options_of(&request);
    check(&request, &sim.state(), &options)?;
    if let Some(tags) = options.get_mut("tags").filter(|_| sim.version() == Version::V9) {
        *tags = normalize_tags(tags);
    }

    let unable = move |error: ApiError| error.prefixed(&format!("unable to create VM {vmid} - "));
    let lock = sim.lock_config_as(host, vmid, Mode::Exclusive, LOCK_WAIT).await.map_err(unable)?;
    let stub = Config::from([("lock".into(), "create".into())]);
    let incarnation = sim.state().claim(vmid, host, stub, &request.actor()).map_err(unable)?;

    let upid = request.fork("qmcreate", move |request, worker| async move {
        if let Err(error) = fill(&request, &worker, options, incarnation).await {
            return sim.change(|state| {
                if state.check_still(vmid, incarnation).is_ok() && state.has_quorum(request.host()) {
                    state.destroy(vmid, &worker.actor, false)?;
                }
                Err(unable(error))
            });
        }
        drop(lock);
        if request.flag("ha-managed") {
            worker.log("Add as HA resource");
            let wanted = if request.flag("start") { "started" } else { "stopped" };
            sim.state().add_ha_resource(vmid, &worker.actor, wanted, Settings::default())?;
            sim.ask_ha_manager(vmid);
        }
        // The start is a task of its own, whose failure is not the creation's.
        if request.flag("start")
            && let Err(error) = power::start(request).await
        {
            worker.log(error.text());
        }
        Ok(())
    });
    Ok(upid.into())
}

fn check(request: &Request, state: &State, options: &Config) -> ApiResult<()> {
    let (caller, vmid, pool) = (state.caller(&request.token), request.vmid(), request.get("pool"));
    options.get("cpu").map_or(Ok(()), |cpu| state.check_cpu(cpu))?;
    state.check_quorum(request.host())?;
    clone::may_allocate(request, state, request.text("vmid"))?;
    if request.flag("ha-managed") {
        caller.need("/", &["Sys.Console"])?;
    }
    match request.get("archive") {
        Some("-") => fail!("pipe requires cli environment"),
        Some(_) => fail!("pve-sim does not restore archives"),
        None => {}
    }
    for (key, value) in options {
        caller.need_for_option(vmid, pool, key, value)?;
        config::check_volumes(request, state, key, value)?;
    }
    caller.need_cpu(request.get("cpu"), None)?;
    config::check_whole(options, options)?;
    if state.version == Version::V9 {
        if request.flag("start") {
            caller.need_on_vm(vmid, pool, &["VM.PowerMgmt"])?;
        }
        // The VM is in no pool yet, and this check does not look at the one that it will join.
        if options.contains_key("tags") {
            caller.need_on_vm(vmid, None, &["VM.Config.Options"])?;
        }
    }
    Ok(())
}

async fn fill(request: &Request, worker: &Worker, options: Config, incarnation: u64) -> ApiResult<()> {
    let (sim, vmid) = (&worker.sim, request.vmid());
    config::queue_for_storages(request, &options).await?;
    worker.work(config::time_to_apply(request, &options)).await?;
    sim.state().check_still(vmid, incarnation)?;
    sim.state().check_writable(request.host(), vmid)?;
    let config = sim.state().build_config(request.host(), vmid, options.clone())?;
    config::log_new_disks(worker, request.host(), &options, &config);
    sim.change(|state| {
        state.edit(vmid, &worker.actor, |vm| {
            vm.config = config;
            vm.pool = request.get("pool").map(Into::into);
        })?;
        if request.flag("template") { state.make_template(vmid, &worker.actor) } else { Ok(()) }
    })
}
