"""Every benchmark runs, on a sliver of its work. What they measure is not judged here."""

import json
import os
import subprocess
import sys

import pytest

from harness import repository

IN_PROCESS = ["journal_append", "layer_read", "layer_write", "layer_zstd", "cluster_lookup"]
THE_REST = [
    *("create_warm", "create_unpooled", "resume", "resume_cold", "resume_deep"),
    *("concurrent_resume", "fork_16", "fork_stall", "exec", "pause", "snapshot_64m"),
    *("snapshot_1gdisk", "snapshot_1gmem", "idle_memory", "overcommit", "soak", "overhead"),
    *("restart", "control_10k", "device", "cluster_schedule", "gateway_exec"),
    *("many_slots", "many_devices"),
]
ON_THE_WORKLOAD = [
    *("wake", "waiting", "crowd", "resume_packed", "turn_bytes", "turn_time", "first_start"),
    *("template_bytes", "copy_tree", "files", "output", "proxy", "egress", "pull", "build"),
    *("lists", "journal"),
]
PLOTTED = {*IN_PROCESS, *THE_REST} - {"pause", "soak"}


def python(*arguments, **options):
    env = {**os.environ, "AENV_BENCH_QUICK": "1", "PYTHONPATH": "tests"}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=repository(), env=env, capture_output=True, **options)


@pytest.mark.parametrize(
    "names",
    [IN_PROCESS, *(pytest.param(it, marks=pytest.mark.full) for it in (THE_REST, ON_THE_WORKLOAD))],
    ids=["quick", "rest", "workload"],
)
def test_each_row_gives_a_ratio_and_can_be_plotted(names):
    run = python("benches", *names, "--json")
    assert run.returncode == 0, run.stderr.decode()
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert {row["name"].partition("/")[0] for row in rows} == set(names)
    for row in rows:
        assert row["unit"]
        assert row["ratio"] == pytest.approx(row["ours"] / row["baseline"], rel=0.01)
    plot = python("benches.plot", input=run.stdout, check=True).stdout.decode()
    assert all(f">{name}<" in plot for name in set(names) & PLOTTED)


def test_an_unknown_name_is_refused_with_the_known_ones():
    run = python("benches", "nothing")
    assert (run.returncode, b"create_warm" in run.stderr) == (2, True)
