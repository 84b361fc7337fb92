//! Notes: sentences that tell what was done outside the API, or remark on the calls.

use std::time::Duration;

use anyhow::{Result, bail};
use regex::Captures;

use crate::credentials::Credentials;
use crate::session::Session;
use crate::varying::regex;

const HOST_BOOT: Duration = Duration::from_secs(20);
const PRIVILEGE: &str = r"(?-i:[A-Z]\w*(?:\.[A-Z]\w*)+)";
const PATH: &str = r"/(?:[\w/.-]*\w)?";

type Action = fn(&mut Session, &Captures) -> Result<()>;

/// Each pattern is tried on a note, and may match several times.
fn actions() -> Vec<(String, Action)> {
    let privileges = format!("{PRIVILEGE}(?:(?:,| and|, and) {PRIVILEGE})*");
    let table: Vec<(&str, Action)> = vec![
        (r"grants .*", grant),
        (r"(?:revokes|takes away|takes back|removes) .*?(PRIVILEGES)", revoke),
        (r"(PRIVILEGES) (?:on PATH )?(?:is|are) (?:taken away|revoked)", revoke),
        (r"privileges on (PATH) are (?:taken away|revoked)", |session, found| {
            session.token.acl.remove(&found[1]);
            session.token.not_propagated.remove(&found[1]);
            Ok(session.sim.add_token(session.token.clone())?)
        }),
        (r"next (\w+ )?calls? (?:has|have|carry|carries) (a wrong secret|no credentials)", spoil_credentials),
        (r"next call carries the cookie .* but no CSRF", |session, _| {
            session.keyring.next = vec![Credentials::Cookie];
            Ok(())
        }),
        (r"from here on, calls carry both", |session, _| {
            session.keyring.usual = Credentials::CookieAndCsrf;
            Ok(())
        }),
        (r"guests? (?:of VM (\d+) )?(?:has|have) booted", |session, found| {
            let named = found.get(1).and_then(|vmid| vmid.as_str().parse::<u32>().ok());
            let running = session.sim.vms().into_iter().filter(|vm| vm.running).map(|vm| vm.vmid);
            session.booted.lock().extend(running.filter(|vmid| named.is_none_or(|named| named == *vmid)));
            Ok(())
        }),
        (r"(\S+) (?:can no longer reach|is cut off)", |session, found| Ok(session.sim.cut_off(&found[1])?)),
        (r"network is (?:mended|back|restored)", |session, _| {
            session.sim.mend_network();
            Ok(())
        }),
        (r"(\S+)(?: and (\S+))? (?:loses?) power", |session, found| {
            Ok(found.iter().skip(1).flatten().try_for_each(|host| session.sim.host_off(host.as_str()))?)
        }),
        (r"(\S+)(?: and (\S+))? (?:gets?|has|have) power", |session, found| {
            for host in found.iter().skip(1).flatten() {
                let (sim, host) = (session.sim.clone(), host.as_str().to_owned());
                tokio::spawn(async move {
                    tokio::time::sleep(HOST_BOOT).await;
                    sim.host_on(&host)
                });
            }
            Ok(())
        }),
        (r"(\S+) answers again", |session, found| Ok(session.sim.host_on(&found[1])?)),
        (r"node-maintenance (enable|disable) ([\w-]+)", |session, found| {
            Ok(session.sim.set_maintenance(&found[2], &found[1] == "enable")?)
        }),
        (r"\bssh\b.* (?:is broken|no longer works|(works again|is mended))", |session, found| {
            session.sim.set_ssh(found.get(1).is_some());
            Ok(())
        }),
        (r"storage '?([\w-]+)'? (?:goes|is|comes) (?:offline|down|(online|back))", |session, found| {
            session.sim.set_storage_online(&found[1], found.get(2).is_some());
            Ok(())
        }),
        (r"VM (\d+) (?:is|gets) locked (?:with|for|by) (?:an? )?'?([a-z-]+)", |session, found| {
            Ok(session.sim.lock_vm(found[1].parse()?, &found[2])?)
        }),
        (r"(?:unlocks VM (\d+)|VM (\d+) is unlocked)", |session, found| {
            Ok(session.sim.unlock_vm(found.extract::<1>().1[0].parse()?)?)
        }),
        (r"\bqm (\w+) (\d+)((?: --?[\w-]+ \S*[^\s.])*)", qm),
    ];
    let expand =
        |pattern: &str| format!("(?i){}", pattern.replace("PRIVILEGES", &privileges).replace("PATH", PATH));
    table.into_iter().map(|(pattern, action)| (expand(pattern), action)).collect()
}

/// A note that only tells what the calls around it show.
fn is_remark(note: &str) -> bool {
    let tells =
        regex(r"(?i)\b(next|calls?|repl(y|ies)|shows?|logs|noticed|has (no )?quorum|still|passed?|later)\b");
    let acts = regex(r"(?i)\b(administrator|root|runs:|cookie|ticket|header)");
    tells.is_match(note) && !acts.is_match(note)
}

pub fn carry_out(session: &mut Session, note: &str) -> Result<()> {
    let mut is_understood = is_remark(note);
    for (pattern, action) in actions() {
        for found in regex(&pattern).captures_iter(note) {
            action(session, &found)?;
            is_understood = true;
        }
    }
    if !is_understood {
        bail!("it is none of the notes that the replay knows");
    }
    Ok(())
}

fn grant(session: &mut Session, sentence: &Captures) -> Result<()> {
    let (privilege, clause) = (regex(PRIVILEGE), regex(&format!("({PRIVILEGE}.*?) on ({PATH})")));
    if !clause.is_match(&sentence[0]) {
        bail!("it names no privilege and path");
    }
    for found in clause.captures_iter(&sentence[0]) {
        let privileges = Vec::from_iter(privilege.find_iter(&found[1]).map(|name| name.as_str()));
        session.token = session.token.clone().grant(&found[2], &privileges);
        session.token.not_propagated.extend(sentence[0].contains("propagate=0").then(|| found[2].into()));
    }
    Ok(session.sim.add_token(session.token.clone())?)
}

fn revoke(session: &mut Session, found: &Captures) -> Result<()> {
    for privilege in regex(PRIVILEGE).find_iter(&found[1]) {
        session.token.acl.values_mut().for_each(|held| _ = held.remove(privilege.as_str()));
    }
    session.token.acl.retain(|_, held| !held.is_empty());
    Ok(session.sim.add_token(session.token.clone())?)
}

fn spoil_credentials(session: &mut Session, found: &Captures) -> Result<()> {
    let word = found.get(1).map_or("one", |word| word.as_str().trim());
    let spelt =
        ["one", "two", "three", "four", "five"].iter().position(|number| *number == word).map(|at| at + 1);
    let Some(count) = spelt.or(word.parse().ok()) else { bail!("'{word}' is not a number of calls") };
    let credentials = if found[2].contains("secret") { Credentials::WrongSecret } else { Credentials::None };
    session.keyring.next = vec![credentials; count.min(1000)];
    Ok(())
}

fn qm(session: &mut Session, found: &Captures) -> Result<()> {
    let (sim, vmid, words) = (&session.sim, found[2].parse()?, Vec::from_iter(found[3].split_whitespace()));
    Ok(match &found[1] {
        "start" => sim.start_vm(vmid),
        "stop" | "shutdown" => sim.stop_vm(vmid),
        "suspend" if words.is_empty() => sim.set_run_state(vmid, "paused"),
        "resume" => sim.set_run_state(vmid, "running"),
        "unlock" => sim.unlock_vm(vmid),
        "destroy" => sim.remove_vm(vmid),
        "set" => words.chunks_exact(2).try_for_each(|pair| match pair[0].trim_start_matches('-') {
            "delete" => sim.unset_config(vmid, pair[1]),
            key => sim.set_config(vmid, key, pair[1]),
        }),
        other => bail!("the replay does not know `qm {other}`"),
    }?)
}
