//! Where the lab's programs, files and ports come from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The root of this repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is hack/lab")
}

/// Refuses to go on where a listener on every interface could be reached from outside.
/// It looks only once, so that the lab may then add a bridge of its own.
pub(crate) fn ensure_isolated() -> Result<()> {
    static ISOLATED: AtomicBool = AtomicBool::new(false);
    if ISOLATED.load(Ordering::Relaxed) {
        return Ok(());
    }
    // Lines are `address index prefix scope flags name` and `name destination ...`, the latter under a heading.
    let addresses = fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    let routes = fs::read_to_string("/proc/net/route").context("the lab runs on Linux only")?;
    let mut interfaces = (addresses.lines().filter_map(|line| line.split_whitespace().last()))
        .chain(routes.lines().skip(1).filter_map(|line| line.split_whitespace().next()));
    ensure!(
        interfaces.all(|name| name == "lo"),
        "the lab needs a network with only loopback: start it with make or cargo, or under hack/isolate"
    );
    ISOLATED.store(true, Ordering::Relaxed);
    Ok(())
}

/// A port of its own. The lab is alone in its network, so counting below the kernel's range cannot collide.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(10_000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A file for `name`'s output that outlives the run, under `target/lab/<program>/`.
pub(crate) fn log_file(name: &str) -> Result<PathBuf> {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let program = env::current_exe().unwrap_or_default();
        let folder = repository().join("target/lab").join(program.file_name().unwrap_or(OsStr::new("run")));
        let _ = fs::remove_dir_all(&folder);
        folder
    });
    fs::create_dir_all(&*FOLDER)?;
    Ok(FOLDER.join(format!("{name}.log")))
}

/// One of the lab's programs, or the one at an absolute path, blind to the user's own kubeconfig, clusterctl
/// settings and variables.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(locate(program));
    command
        .env_clear()
        .env("HOME", env::temp_dir())
        .env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true")
        .stdin(Stdio::null());
    command
}

fn locate(program: &str) -> PathBuf {
    let chosen = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    match program {
        "capve" => chosen("CAPVE_BIN").unwrap_or_else(built_capve),
        "capi-core" | "capi-bootstrap" | "capi-control-plane" | "clusterctl" => {
            chosen("CAPI_BIN_DIR").unwrap_or_else(|| repository().join(".lab/capi")).join(program)
        }
        _ => repository().join(".lab/kubernetes/bin").join(program),
    }
}

/// The `capve` that Cargo built along with this program: beside it or, for a test, one folder up.
fn built_capve() -> PathBuf {
    let program = env::current_exe().unwrap_or_default();
    let folder = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
    folder.unwrap_or(&program).join("capve")
}

/// Runs a program to its end and returns what it printed; if it fails, the error holds its complaint.
pub async fn output(command: impl Into<tokio::process::Command>) -> Result<String> {
    let mut command = command.into();
    let program = Path::new(command.as_std().get_program()).display().to_string();
    let output = command.kill_on_drop(true).output().await.with_context(|| format!("running {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
