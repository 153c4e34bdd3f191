"""The benchmarks that are Rust programs, built beside `aenv` from the folders here."""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import aenv_binary, wait_until

from .measure import Row


def built(crate: str) -> Path:
    path = aenv_binary().resolve().with_name(f"aenv-bench-{crate}")
    if not path.exists():
        raise FileNotFoundError(f"no {path}: run `cargo build --release --workspace`")
    return path


def has_no_routes() -> bool:
    return len(Path("/proc/net/route").read_text().splitlines()) <= 1


def program(crate: str, row: str) -> Callable[[Path], Iterator[Row]]:
    def rows(directory: Path) -> Iterator[Row]:
        path = built(crate)
        # A node is not started beside routes, and the kernel removes an earlier row's links late.
        wait_until(has_no_routes, "the last row's routes are gone")
        with subprocess.Popen([path, directory, row], stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            yield from map(Row.parse, process.stdout)
        if process.returncode != 0:
            raise RuntimeError(f"{path.name} {row} ended with status {process.returncode}")

    return rows
