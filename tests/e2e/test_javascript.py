"""Runs the tests of E2B's JavaScript SDK, in `sdk.test.js`."""

import subprocess
from pathlib import Path

from harness import repository


def test_the_javascript_sdk_works_unchanged(node, capsys):
    node_22 = repository() / "node_modules/.bin/node"
    assert node_22.exists(), "Node 22 and the SDK are missing: run `npm ci`"
    tests = Path(__file__).with_name("sdk.test.js")
    with capsys.disabled():
        print()
        subprocess.run([node_22, "--test", "--test-reporter=spec", tests], check=True)
