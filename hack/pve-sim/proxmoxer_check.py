"""Drives the pve-sim program with proxmoxer, a client that was written against real Proxmox."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proxmoxer import ProxmoxAPI, ResourceException  # type: ignore[import-untyped]
from proxmoxer.tools import Tasks  # type: ignore[import-untyped]

# Tasks take a moment, so that the client has to follow them.
WORLD = "timings: {clone: 0.2, upload: 0.1, start: 0.1, stop: 0.1, destroy: 0.1}"
SEED = "local:iso/seed.iso"


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        sys.exit(f"FAILED {what}: got {got!r}, wanted {wanted!r}")
    print(f"  ok  {what}")


@contextmanager
def simulator(program: str, version: str, folder: Path) -> Iterator[ProxmoxAPI]:
    world, ca = folder / "world.yaml", folder / "ca.pem"
    world.write_text(WORLD)
    flags = ["--version", version, "--listen", "127.0.0.1:0", "--world", str(world), "--ca-file", str(ca)]
    with subprocess.Popen([program, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            printed: dict[str, str] = {}
            for line in process.stdout or []:
                name, value = shlex.split(line)[1].split("=", 1)
                printed[name] = value
                if name == "PROXMOX_FINGERPRINT":
                    break
            else:
                sys.exit("FAILED: pve-sim ended before it listened")
            user, token = printed["PROXMOX_TOKEN"].split("!")
            yield ProxmoxAPI(
                printed["PROXMOX_URL"].removeprefix("https://"),
                user=user,
                token_name=token,
                token_value=printed["PROXMOX_SECRET"],
                verify_ssl=str(ca),
            )
        finally:
            process.terminate()


def check(api: ProxmoxAPI, version: str, folder: Path) -> None:
    def finish(what: str, upid: str) -> None:
        status = Tasks.blocking_status(api, upid, timeout=60, polling_interval=0.05)
        expect(what, status and status["exitstatus"], "OK")

    def vmids() -> list[int]:
        return [row["vmid"] for row in api.cluster.resources.get(type="vm")]

    expect("version", api.version.get()["release"].split(".")[0], version)
    expect("list hosts", [host["node"] for host in api.nodes.get()], ["pve1", "pve2", "pve3"])
    expect("list VMs", vmids(), [9000])

    vmid = int(api.cluster.nextid.get())
    finish("clone", api.nodes("pve1").qemu(9000).clone.post(newid=vmid, name="check", target="pve2", full=1))
    vm, storage = api.nodes("pve2").qemu(vmid), api.nodes("pve2").storage("local")

    seed = folder / "seed.iso"
    seed.write_bytes(bytes(range(256)) * 64)
    with seed.open("rb") as file:
        finish("upload", storage.upload.post(content="iso", filename=file))
    expect("list ISOs", [(iso["volid"], iso["size"]) for iso in storage.content.get()], [(SEED, 16384)])

    vm.config.put(cores=4, tags="b;a", ide2=f"{SEED},media=cdrom")
    config = vm.config.get()
    expect("configure", (config["cores"], config["tags"]), (4, "a;b"))
    finish("resize", vm.resize.put(disk="scsi0", size="+5G"))
    finish("start", vm.status.start.post())

    vm.agent("file-write").post(file="/etc/motd", content="a=b; c&d\n")
    expect("read a guest's file", vm.agent("file-read").get(file="/etc/motd")["content"], "a=b; c&d\n")
    pid = vm.agent.exec.post(command="cat /etc/motd")["pid"]
    expect("run a program", vm.agent("exec-status").get(pid=pid)["out-data"], "a=b; c&d\n")

    refusal = None
    try:
        vm.config.put(colour="red")
    except ResourceException as error:
        refusal = (error.status_code, list(error.errors))
    expect("refuse an unknown parameter", refusal, (400, ["colour"]))

    finish("stop", vm.status.stop.post())
    finish("destroy", vm.delete(purge=1))
    finish("delete the ISO", storage.content(SEED).delete())
    expect("nothing left", (vmids(), storage.content.get()), ([9000], []))


def main(program: str) -> None:
    # The simulator is on loopback, whatever proxy the environment names.
    os.environ["no_proxy"] = "127.0.0.1"
    for version in ("8", "9"):
        print(f"Proxmox VE {version}")
        with tempfile.TemporaryDirectory() as folder, simulator(program, version, Path(folder)) as api:
            check(api, version, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1])
