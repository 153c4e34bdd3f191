"""E2B's own CLI, unchanged."""

import json
import os
import re
import subprocess

from harness import npm_program, wait_until


def test_e2bs_cli_takes_a_sandbox_through_its_life(node, tmp_path):
    def e2b(*args, status=0, stdin=""):
        result = subprocess.run(
            [npm_program("node"), npm_program("e2b"), "sandbox", *args],
            env={**os.environ, "HOME": str(tmp_path), "NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"},
            cwd=tmp_path,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result
        return result.stdout

    def rows(*args):
        return [json.loads(line) for line in e2b(*args, "--format", "json").splitlines() if line]

    sandbox_id = re.search("[0-9a-f]{32}", e2b("create", "--detach", "--timeout", "900"))[0]
    assert [row["sandboxId"] for row in json.loads(e2b("list", "--format", "json"))] == [sandbox_id]
    assert e2b("exec", sandbox_id, "cat; exit 3", stdin="piped", status=3) == "piped"
    assert wait_until(lambda: rows("metrics", sandbox_id), "it has a sample")[-1]["memUsed"] > 0
    e2b("pause", sandbox_id)
    assert node.state(sandbox_id) == "paused"
    e2b("resume", sandbox_id)
    assert node.state(sandbox_id) == "running"
    e2b("kill", sandbox_id)
    assert [row["message"] for row in rows("logs", sandbox_id)] == [
        "Sandbox started",
        "Sandbox paused",
        "Sandbox resumed",
        "Sandbox ended: requested",
    ]
