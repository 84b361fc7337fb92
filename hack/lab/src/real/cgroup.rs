//! The lab's cgroups, on version 1 and version 2.

use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub(super) const MOUNT_POINT: &str = "/sys/fs/cgroup";
const LAB: &str = "capve-lab";
/// Against the rest of the machine. With less than half a core, control-plane Pods fail their probes.
const CPU_WEIGHT_FACTOR: u32 = 8;
/// What the whole lab may take, with its page cache, so that a runaway guest cannot take the machine down.
const MEMORY_LIMIT_BYTES: u64 = 8 << 30;
const THREAD_LIMIT: u32 = 8192;
const KUBELET_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Hierarchy {
    pub mount_point: PathBuf,
    /// Such as `cpu,cpuacct` or `name=systemd`. Version 2 has none.
    pub controllers: Option<String>,
}

impl Hierarchy {
    /// Whether this is version 2 alone, and not beside version 1.
    pub fn is_unified(&self) -> bool {
        self.mount_point == Path::new(MOUNT_POINT)
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().flat_map(|list| list.split(',')).any(|name| name == controller)
    }
}

/// One cgroup, which has a folder in each hierarchy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cgroup(Vec<(Hierarchy, PathBuf)>);

impl Cgroup {
    /// Where the lab's cgroup is, or will be. The caller must not have joined it yet.
    pub fn of_lab() -> Result<Self> {
        let lab =
            Self::locate(&fs::read_to_string("/proc/self/cgroup")?, &fs::read_to_string("/proc/mounts")?);
        ensure!(!lab.0.is_empty(), "no cgroups are mounted at {MOUNT_POINT}");
        Ok(lab)
    }

    /// On version 1 the lab stays below its caller. On version 2 a cgroup with processes cannot pass controllers
    /// on, so the lab goes below the root.
    fn locate(memberships: &str, mounts: &str) -> Self {
        let mounts: Vec<Vec<&str>> = mounts.lines().map(|line| line.split(' ').collect()).collect();
        let folders = memberships.lines().filter_map(|line| {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { return None };
            let mount_point = mounts.iter().find_map(|mount| match mount[..] {
                [_, point, ..] if !point.starts_with(MOUNT_POINT) => None,
                [_, point, "cgroup2", ..] => controllers.is_empty().then_some(point),
                [_, point, "cgroup", options, ..] => {
                    controllers.split(',').all(|name| options.split(',').any(|o| o == name)).then_some(point)
                }
                _ => None,
            })?;
            let controllers = (!controllers.is_empty()).then(|| controllers.to_owned());
            let hierarchy = Hierarchy { mount_point: mount_point.into(), controllers };
            let parent = if hierarchy.is_unified() { "" } else { path.trim_start_matches('/') };
            let folder = hierarchy.mount_point.join(parent).join(LAB);
            Some((hierarchy, folder))
        });
        Self(folders.collect())
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.iter().map(|(hierarchy, folder)| (hierarchy.clone(), folder.join(name))).collect())
    }

    pub fn hierarchies(&self) -> Vec<&Hierarchy> {
        self.0.iter().map(|(hierarchy, _)| hierarchy).collect()
    }

    pub fn create(&self) -> Result<()> {
        for (hierarchy, folder) in &self.0 {
            fs::create_dir(folder).with_context(|| format!("making the cgroup {}", folder.display()))?;
            // On version 1 a new cpuset is empty, and takes no process.
            for file in ["cpuset.cpus", "cpuset.mems"].iter().filter(|_| hierarchy.has("cpuset")) {
                write(folder, file, fs::read_to_string(folder.with_file_name(file))?)?;
            }
        }
        Ok(())
    }

    /// Creates the lab's own cgroup, which has its limits and passes all controllers on to its children.
    pub fn create_as_parent(&self) -> Result<()> {
        for controller in KUBELET_CONTROLLERS {
            ensure!(
                self.0.iter().any(|(hierarchy, _)| hierarchy.is_unified() || hierarchy.has(controller)),
                "a kubelet needs the cgroup controller {controller}: mount it below {MOUNT_POINT}"
            );
        }
        self.create()?;
        for (hierarchy, folder) in &self.0 {
            if hierarchy.has("cpu") {
                write(folder, "cpu.shares", 1024 * CPU_WEIGHT_FACTOR)?;
            }
            if hierarchy.has("memory") {
                write(folder, "memory.limit_in_bytes", MEMORY_LIMIT_BYTES)?;
            }
            if hierarchy.has("pids") {
                write(folder, "pids.max", THREAD_LIMIT)?;
            }
            if hierarchy.is_unified() {
                let available = fs::read_to_string(folder.join("cgroup.controllers"))?;
                let available: Vec<_> = available.split_whitespace().collect();
                if let Some(missing) = KUBELET_CONTROLLERS.iter().find(|name| !available.contains(name)) {
                    bail!(
                        "a kubelet needs the cgroup controller {missing}: \
                         run `echo +{missing} >{MOUNT_POINT}/cgroup.subtree_control` as root"
                    );
                }
                write(folder, "cgroup.subtree_control", format!("+{}", available.join(" +")))?;
                write(folder, "cpu.weight", 100 * CPU_WEIGHT_FACTOR)?;
                write(folder, "memory.max", MEMORY_LIMIT_BYTES)?;
                write(folder, "pids.max", THREAD_LIMIT)?;
            }
        }
        Ok(())
    }

    /// Lets a user make cgroups below this one, and move processes among them.
    pub fn hand_to(&self, id: u32) -> Result<()> {
        for (_, folder) in &self.0 {
            let files = ["", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads", "tasks"];
            for path in files.iter().map(|file| folder.join(file)).filter(|path| path.exists()) {
                chown(path, Some(id), Some(id))?;
            }
        }
        Ok(())
    }

    /// Moves this process in.
    pub fn join(&self) -> Result<()> {
        self.0.iter().try_for_each(|(_, folder)| write(folder, "cgroup.procs", process::id()))
    }

    /// Kills every process in it and below it, and removes it. It need not exist.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let mut left = Vec::new();
            self.0.iter().for_each(|(_, folder)| list_children_first(folder, &mut left));
            let Some(last) = left.last() else { return Ok(()) };
            ensure!(Instant::now() < deadline, "the cgroup {} will not go", last.display());
            // Parents go first, so that a guest's systemd is dead before it could restart anything.
            left.iter().rev().for_each(|folder| kill_members(folder));
            for folder in &left {
                let _still_busy = fs::remove_dir(folder);
            }
            thread::sleep(Duration::from_millis(50));
        }
    }
}

fn write(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = folder.join(file);
    fs::write(&path, value.to_string()).with_context(|| format!("writing {}", path.display()))
}

fn list_children_first(folder: &Path, list: &mut Vec<PathBuf>) {
    let Ok(entries) = fs::read_dir(folder) else { return };
    for entry in entries.filter_map(io::Result::ok) {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list_children_first(&entry.path(), list);
        }
    }
    list.push(folder.to_owned());
}

/// Failures are ignored, since processes and cgroups vanish meanwhile and the caller tries again.
fn kill_members(folder: &Path) {
    let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    // A process of another PID namespace is listed as 0, which to `kill` would mean our own process group.
    for pid in members.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    // runc freezes a container for a moment, and on version 1 a frozen process does not die.
    let _ = write(folder, "freezer.state", "THAWED");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(memberships: &str, mounts: &str) -> Vec<String> {
        Cgroup::locate(memberships, mounts).0.iter().map(|(_, path)| path.display().to_string()).collect()
    }

    #[test]
    fn on_version_1_the_lab_is_below_its_caller_in_each_mounted_hierarchy() {
        let memberships = "4:net_cls:/\n3:cpu,cpuacct:/job\n2:cpuset:/\n1:name=systemd:/a:b\n0::/user\n";
        let mounts = "tmpfs /sys/fs/cgroup tmpfs rw 0 0\n\
                      cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0\n\
                      cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n\
                      cgroup /sys/fs/cgroup/systemd cgroup rw,xattr,name=systemd 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n";
        let expected = ["cpu,cpuacct/job", "cpuset", "systemd/a:b", "unified/user"];
        assert_eq!(folders(memberships, mounts), expected.map(|path| format!("{MOUNT_POINT}/{path}/{LAB}")));
    }

    #[test]
    fn on_version_2_the_lab_is_below_the_root() {
        let mounts = "none /run/other cgroup2 rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n";
        assert_eq!(folders("0::/user.slice/session-1.scope\n", mounts), ["/sys/fs/cgroup/capve-lab"]);
    }
}
