"""Runs the tests of E2B's JavaScript SDK, in `sdk.test.js`."""

import subprocess
from pathlib import Path

from harness import npm_program


def test_the_javascript_sdk_works_unchanged(node, capsys):
    tests = Path(__file__).with_name("sdk.test.js")
    with capsys.disabled():
        print()
        subprocess.run([npm_program("node"), "--test", "--test-reporter=spec", tests], check=True)
