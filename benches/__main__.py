"""Runs the named benchmarks or groups of them, or all."""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import harness

from . import (
    copy_tree,
    density,
    features,
    first_start,
    gateway,
    lab,
    lifecycle,
    running,
    snapshots,
    soak,
    turns,
    waiting,
)
from .measure import Row
from .programs import program
from .targets import target_of

#: Each is given a directory of its own, and yields the row of its name, or that row's cases.
Benchmark = Callable[[Path], Iterator[Row]]

GROUPS: dict[str, dict[str, Benchmark]] = {
    "start": {
        "create_warm": lifecycle.create_warm,
        "create_unpooled": lifecycle.create_unpooled,
        "resume": lifecycle.resume,
        "wake": waiting.wake,
        "resume_cold": lifecycle.resume_cold,
        "resume_packed": turns.resume_packed,
        "first_start": first_start.first_start,
        "resume_deep": lifecycle.resume_deep,
        "concurrent_resume": lifecycle.concurrent_resume,
        "fork_16": lifecycle.fork_16,
        "fork_stall": running.fork_stall,
        "exec": running.exec_true,
        "fresh_memory": lifecycle.fresh_memory,
    },
    "capture": {
        "pause": lifecycle.pause,
        "snapshot_64m": snapshots.snapshot_64m,
        "snapshot_1gdisk": snapshots.snapshot_1gdisk,
        "snapshot_1gmem": snapshots.snapshot_1gmem,
        "turn_bytes": turns.turn_bytes,
        "turn_time": turns.turn_time,
        "template_bytes": first_start.template_bytes,
    },
    "density": {
        "idle_memory": density.idle_memory,
        "overcommit": density.overcommit,
        "waiting": waiting.waiting,
        "crowd": waiting.crowd,
        "soak": soak.soak,
    },
    "firecracker": {f"firecracker/{row}": lab.on_firecracker(row) for row in lab.ON_FIRECRACKER},
    "control": {
        row: program("control", row)
        for row in ("overhead", "journal_append", "restart", "control_10k")
    },
    "storage": {
        row: program("storage", row)
        for row in ("layer_read", "layer_write", "layer_zstd", "device")
    }
    | {"device_in_lab": lab.device_in_lab},
    "scale": {
        "many_slots": program("network", "many_slots"),
        "many_devices": program("storage", "many_devices"),
        "many_devices_in_lab": lab.many_devices_in_lab,
    },
    "features": {"copy_tree": copy_tree.copy_tree} | features.ROWS,
    "cluster": {
        "cluster_schedule": program("cluster", "cluster_schedule"),
        "cluster_lookup": program("cluster", "cluster_lookup"),
        "gateway_exec": gateway.gateway_exec,
    },
}
#: These run only when they are named.
EXTRAS: dict[str, Benchmark] = {"lifecycle": lifecycle.summary}


def choose(names: list[str]) -> dict[str, Benchmark]:
    single = {name: run for group in GROUPS.values() for name, run in group.items()} | EXTRAS
    chosen: dict[str, Benchmark] = {}
    for name in names or GROUPS:
        if name not in GROUPS and name not in single:
            raise LookupError(f"no benchmark {name!r}: choose from {', '.join([*GROUPS, *single])}")
        chosen |= GROUPS[name] if name in GROUPS else {name: single[name]}
    return chosen


def as_text(row: Row) -> str:
    line = f"{row.name:48} {row.ours:10.5g} {row.baseline:10.5g} {row.unit:6} {row.ratio:6.2f}"
    if target := target_of(row.name):
        line += f"  {target!s:7}{'' if target.is_met_by(row.ratio) else 'MISSED':6}"
    tails = f"  p99 {row.ours_p99:.4g} and {row.baseline_p99:.4g}" if row.ours_p99 else ""
    return line + tails + (f"  {row.note}" if row.note else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a row, or {', '.join(GROUPS)}")
    parser.add_argument("--json", action="store_true", help="print one JSON line per row")
    options = parser.parse_intermixed_args()
    try:
        chosen = choose(options.names)
    except LookupError as error:
        parser.error(str(error))

    harness.isolate()
    if not options.json:
        print(f"{'':48} {'aenv':>10} {'baseline':>10} {'':6} {'ratio':>6}  target", flush=True)
    failed = []
    for name, run in chosen.items():
        try:
            # /tmp may be in memory, where an fsync costs nothing.
            with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
                for row in run(Path(directory)):
                    print(row.json() if options.json else as_text(row), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"these did not finish: {', '.join(failed)}")


main()
