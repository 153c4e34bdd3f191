"""The ublk cases of the storage rows, in the lab. It is emulated, so only ratios mean anything."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from harness import Lab

from .measure import QUICK, Row
from .programs import built

#: The lab is too slow for the whole image.
IMAGE_MIB = 16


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
