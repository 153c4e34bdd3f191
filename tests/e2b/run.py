"""Runs E2B's own tests, with the SDK of this interpreter, against a node of its own.

Every test runs as written. One that may have run out of time runs again with its times scaled.
The exit status is 0 only if the tests that still do not pass are exactly those in `expected.toml`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stage import stage

import harness

HERE = Path(__file__).resolve().parent
#: The version of the SDK that the tests belong to.
THEIR_SDK = "2.45.1"
EVERYTHING = ["tests/sync", "tests/shared/git"]
SCALE = 6


@dataclass(frozen=True)
class Result:
    """A line from the recorder. A file that cannot be imported is one failed test."""

    test: str
    outcome: str
    reached: bool
    error: str


def expectations() -> dict[str, Any]:
    return tomllib.loads((HERE / "expected.toml").read_text())


def expected_failures() -> dict[str, str]:
    """Why each test cannot pass with this SDK."""
    return {
        test: group["reason"]
        for group in expectations()["failure"]
        if version("e2b") != THEIR_SDK or not group.get("newer_sdk_only")
        for test in group["tests"]
    }


def may_be_late(result: Result) -> bool:
    """No other failure gets a second try, which would hide a fault that comes only now and then."""
    if result.outcome != "failed" or result.test in expected_failures() or "500: " in result.error:
        return False
    hurried = result.test.startswith(tuple(expectations()["hurried"]))
    return "::" in result.test and (hurried or "from pytest-timeout" in result.error)


def pytest(folder: Path, env: Mapping[str, str], log: Path, args: Sequence[str]) -> list[Result]:
    results = log.with_suffix(".jsonl")
    results.write_text("")
    env = {**os.environ, **env, "PYTHONPATH": str(HERE), "AENV_SUITE_RESULTS": str(results)}
    command = [sys.executable, "-m", "pytest", "-p", "recorder", "--continue-on-collection-errors"]
    command += ["--verbose", "--tb=short", "--durations=10", *args]
    print(f"pytest is writing to {log}", flush=True)
    with log.open("w") as output:
        status = subprocess.call(command, cwd=folder, env=env, stdout=output, stderr=output)
    if status not in (0, 1):
        sys.exit(f"error: pytest stopped with status {status}:\n{log.read_text()[-4000:]}")
    return [Result(**json.loads(line)) for line in results.read_text().splitlines()]


def report(results: Sequence[Result], scaled: Sequence[Result]) -> bool:
    """Prints the counts, and names each test that did not simply pass. Returns the verdict."""
    expected, again = expected_failures(), {result.test: result for result in scaled}
    wrong = 0
    for reached, title in ((True, "reach the node"), (False, "do not reach it")):
        chosen = [result for result in results if result.reached == reached]
        groups: dict[str, list[str]] = defaultdict(list)
        for result in chosen:
            last = again.get(result.test, result)
            if result.test in expected and result.outcome == "passed":
                groups["WRONG: pass, but are in expected.toml"].append(result.test)
                wrong += 1
            elif result.test in expected:
                groups[f"do not pass: {expected[result.test]}"].append(result.test)
            elif last.outcome != "passed":
                groups["WRONG: do not pass, unexplained"].append(
                    f"{last.test}: {last.outcome}: {last.error}"
                )
                wrong += 1
            elif last is not result:
                groups[f"pass with {SCALE} times as long"].append(f"{last.test}: {result.error}")
        passed = len(chosen) - sum(map(len, groups.values()))
        print(f"\ne2b {version('e2b')}: {len(chosen)} tests {title}\n{passed:5} pass as written")
        for heading, tests in groups.items():
            print(f"{len(tests):5} {heading}", *tests, sep="\n        ")
    return not wrong and any(result.reached for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="holds E2B's tests/ and pytest.ini")
    parser.add_argument("logs", type=Path, help="where the logs go")
    parser.add_argument("tests", nargs="*", default=EVERYTHING, help="files or tests to run")
    args = parser.parse_args()
    logs = args.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    harness.isolate()
    with tempfile.TemporaryDirectory(prefix="e2b-suite-") as scratch:
        # Beside the tests is the SDK's source, which would be imported in place of the package.
        folder = Path(scratch, "suite")
        shutil.copytree(args.source / "tests", folder / "tests")
        shutil.copy(args.source / "pytest.ini", folder)
        with stage(Path(scratch), logs) as env:
            results = pytest(folder, env, logs / "as-written.log", args.tests)
            scaled = []
            if late := [result.test for result in results if may_be_late(result)]:
                env["AENV_SUITE_SCALE"] = str(SCALE)
                scaled = pytest(folder, env, logs / "scaled.log", ["-p", "scaler", *late])
    sys.exit(0 if report(results, scaled) else 1)


if __name__ == "__main__":
    main()
