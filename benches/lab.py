"""The ublk cases of `device`, in the lab. It is emulated, so only the ratios mean anything."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from harness import Lab, aenv_binary

from .measure import QUICK, Row

#: The lab is too slow for the whole image.
IMAGE_MIB = 16


def rows(directory: Path) -> Iterator[Row]:
    program = aenv_binary().resolve().with_name("aenv-bench-storage")
    if not program.exists():
        raise FileNotFoundError(f"no {program}: run `cargo build --release --workspace`")
    size = "AENV_BENCH_QUICK=1" if QUICK else f"AENV_BENCH_IMAGE_MIB={IMAGE_MIB}"
    with Lab(directory) as lab:
        lab.install(program)
        for cases in ("device/ublk_read", "device/ublk_write"):
            for line in lab.run(f"{size} '{program}' /data {cases}").stdout.splitlines():
                yield dataclasses.replace(Row.parse(line), note="in the emulated lab")
