//! Applies to a simulated Proxmox the `pveum` and `pvesm` commands that `capve` prints for a person to run.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use pve_sim::{Pool, Storage, StorageKind, World};

/// A real shell splits the words, and these stand in for the programs.
const PROGRAMS: &str = r#"
record() { printf '%s\t' "$@"; echo; }
pveum() { record pveum "$@"; }
pvesm() { record pvesm "$@"; }
base64() { :; }
cat() { [ "$1" = /etc/pve/storage.cfg ] && printf %s "$STORAGE_CFG"; }
awk() { command -p awk "$@"; }
grep() { command -p grep "$@"; }
"#;

/// Runs `script` against `world`. Whatever it grants goes to the world's first token.
pub fn run_on_host(world: &mut World, script: &str) -> Result<()> {
    let shell = Command::new("/bin/sh")
        .env("PATH", "/nonexistent")
        .env("STORAGE_CFG", storage_cfg(world))
        .arg("-ec")
        .arg(PROGRAMS.to_owned() + script)
        .output()?;
    ensure!(shell.status.success(), "the script failed: {}", String::from_utf8_lossy(&shell.stderr));

    let commands = String::from_utf8(shell.stdout)?;
    let mut roles = BTreeMap::new();
    // A line without a tab is what the script says to a person.
    for line in commands.lines().filter(|line| line.contains('\t')) {
        match line.split_terminator('\t').collect::<Vec<_>>()[..] {
            [] | ["pveum", "user" | "role", "add", ..] | ["pveum", "user", "token", "add", ..] => {}
            ["pveum", "role", "modify", role, "--privs", privileges] => drop(roles.insert(role, privileges)),
            ["pveum", "acl", "modify", path, "--users", _, ref options @ .., "--roles", role] => {
                if options.ends_with(&["--propagate", "0"]) {
                    world.tokens[0].not_propagated.insert(path.to_owned());
                }
                let privileges = roles.get(role).with_context(|| format!("there is no role {role}"))?;
                let granted = world.tokens[0].acl.entry(path.to_owned()).or_default();
                granted.extend(privileges.split(',').map(str::to_owned));
            }
            ["pveum", "pool", "add", name] => {
                if world.pools.iter().all(|pool| pool.name != name) {
                    world.pools.push(Pool::new(name));
                }
            }
            ["pvesm", "add", "dir", name, "--path", _, "--content", content] => {
                world.storages.push(Storage::local(
                    name,
                    StorageKind::Dir,
                    &Vec::from_iter(content.split(',')),
                ));
            }
            [
                "pvesm",
                "add",
                "dir",
                name,
                "--path",
                path,
                "--content",
                content,
                "--shared",
                "1",
                "--is_mountpoint",
                mount,
            ] => {
                let is_mounted = world.storages.iter().any(|it| mount_point(it).as_deref() == Some(mount));
                ensure!(is_mounted && path.starts_with(mount), "{path} is on no mounted storage: {line}");
                let storage = Storage::shared(name, StorageKind::Dir, &Vec::from_iter(content.split(',')));
                world.storages.push(Storage { path: Some(path.into()), ..storage });
            }
            ["pvesm", "set", name, "--content", content] => {
                let storage = world.storages.iter_mut().find(|storage| storage.name == name);
                storage.context("no such storage")?.content = content.split(',').map(str::to_owned).collect();
            }
            _ => bail!("unknown command: {line}"),
        }
    }
    Ok(())
}

/// The world's storages as `/etc/pve/storage.cfg` has them.
fn storage_cfg(world: &World) -> String {
    let section = |storage: &Storage| {
        let kind = format!("{:?}", storage.kind).to_lowercase();
        let mut text = format!("{kind}: {}\n", storage.name);
        text.extend(mount_point(storage).map(|path| format!("\tpath {path}\n")));
        text += &format!("\tcontent {}\n", storage.content.join(","));
        text.extend((!storage.hosts.is_empty()).then(|| format!("\tnodes {}\n", storage.hosts.join(","))));
        text + "\n"
    };
    world.storages.iter().map(section).collect()
}

fn mount_point(storage: &Storage) -> Option<String> {
    matches!(storage.kind, StorageKind::Nfs | StorageKind::Cifs | StorageKind::Cephfs)
        .then(|| storage.path.clone().unwrap_or_else(|| format!("/mnt/pve/{}", storage.name)))
}

/// `world` after `capve setup ARGUMENTS`, with a token that has what that grants and nothing else.
pub fn set_up(mut world: World, arguments: &[&str]) -> Result<World> {
    let major = world.version.major().to_string();
    let setup = crate::command("capve").args(["setup", "--pve-version", &major]).args(arguments).output()?;
    ensure!(setup.status.success(), "capve setup failed: {}", String::from_utf8_lossy(&setup.stderr));
    world.tokens[0].acl.clear();
    run_on_host(&mut world, &String::from_utf8(setup.stdout)?)?;
    Ok(world)
}
