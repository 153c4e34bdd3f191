"""The program that the quickstart runs."""

import subprocess
import sys

from harness import repository


def test_the_first_example_runs_and_cleans_up_after_itself(node):
    subprocess.run([sys.executable, repository() / "examples/01_pause_and_fork.py"], check=True)
    assert node.sandboxes() == []
    assert node.snapshots() == []
