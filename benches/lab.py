"""The rows that need ublk or KVM, in the lab. It is emulated, so only ratios and counts tell."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import Lab, repository

from .measure import QUICK, Row
from .programs import built

#: The lab is too slow for the whole image.
IMAGE_MIB = 16
#: The rows that are measured on Firecracker, and how many pairs the lab has time for.
ON_FIRECRACKER = {"create_unpooled": 9, "resume": 9, "snapshot_64m": 3, "fresh_memory": 1}


def rows_in_lab(directory: Path, name: str, *, firecracker: bool, quick: bool = QUICK) -> str:
    """Runs a row with guests on KVM and ublk. Returns all that it prints, with its rows last."""
    env = f"AENV_BENCH_QUICK={quick:d} AENV_BENCH_COUNTS=1"
    env += f" AENV_BENCH_SAMPLES={ON_FIRECRACKER.get(name, 1)}"
    env += " AENV_BIN=/data/aenv AENV_DEPS_PATH=/deps PYTHONPATH=tests"
    env += " AENV_FIRECRACKER=/data/firecracker" if firecracker else ""
    command = shlex.join([sys.executable, "-m", "benches", name, "--json"])
    # The SDK makes no client without certificates, even for plain HTTP.
    with Lab(directory, 6144, shared=[repository(), Path(sys.prefix), Path("/etc/ssl")]) as lab:
        lab.run("mkdir -p /var /data/tmp; ln -s /data/tmp /var/tmp")
        # Reading them from the lab's root would count as FUSE requests.
        lab.run("cp /lab/aenv /data" + ("; cp /lab/firecracker /data" if firecracker else ""))
        lab.run("mount -t tracefs tracefs /sys/kernel/tracing")
        return lab.run(
            f"cd {shlex.quote(str(repository()))}; {env} {command}", patience=3600
        ).stdout


def on_firecracker(name: str) -> Callable[[Path], Iterator[Row]]:
    def run(directory: Path) -> Iterator[Row]:
        if not os.environ.get("AENV_FIRECRACKER"):
            print(f"firecracker/{name} WAS NOT MEASURED: set AENV_FIRECRACKER", file=sys.stderr)
            return
        row = Row.parse(rows_in_lab(directory, name, firecracker=True).splitlines()[-1])
        yield dataclasses.replace(row, name=f"firecracker/{name}")

    return run


def device_in_lab(directory: Path) -> Iterator[Row]:
    return in_lab(directory, "device/ublk_read", "device/ublk_write")


def many_devices_in_lab(directory: Path) -> Iterator[Row]:
    return in_lab(directory, "many_devices/ublk")


def in_lab(directory: Path, *wanted: str) -> Iterator[Row]:
    """A host that has ublk measures these as part of their rows."""
    if Path("/dev/ublk-control").exists():
        return
    program = built("storage")
    size = "AENV_BENCH_QUICK=1" if QUICK else f"AENV_BENCH_IMAGE_MIB={IMAGE_MIB}"
    with Lab(directory) as lab:
        lab.install(program)
        for cases in wanted:
            for line in lab.run(f"{size} '{program}' /data {cases}").stdout.splitlines():
                yield dataclasses.replace(Row.parse(line), note="in the emulated lab")
