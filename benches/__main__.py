"""Runs the named benchmarks, or all."""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

import harness

from . import lifecycle

BENCHMARKS = {"lifecycle": lifecycle.rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--json", action="store_true", help="print one JSON line per row")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark {unknown[0]!r}: choose from {', '.join(BENCHMARKS)}")

    harness.isolate()
    if not options.json:
        print(f"{'':20} {'aenv':>12} {'baseline':>12} {'ratio':>6}", flush=True)
    for name in options.names or BENCHMARKS:
        # /tmp may be in memory, where an fsync costs nothing.
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            for row in BENCHMARKS[name](Path(directory)):
                times = f"{row.ours:9} {row.unit} {row.baseline:9} {row.unit}"
                line = f"{row.name:20} {times} {row.ratio:6.2f}"
                print(json.dumps(dataclasses.asdict(row)) if options.json else line, flush=True)


main()
