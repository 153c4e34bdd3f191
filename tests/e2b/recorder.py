"""A pytest plugin that writes a line for each test: how it ended, and whether it reached the node.

It changes nothing that a test can see.
"""

import json
import os
import subprocess
from collections.abc import Generator
from typing import Any

import pytest

_reports: list[pytest.TestReport] = []


def _packets() -> int:
    command = ["nft", "--json", "list", "counter", *os.environ["AENV_SUITE_COUNTER"].split()]
    return int(json.loads(subprocess.check_output(command))["nftables"][-1]["counter"]["packets"])


def _record(test: str, outcome: str, reached: bool, report: Any) -> None:
    errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line[:2] == "E "]
    line = {"test": test, "outcome": outcome, "reached": reached, "error": " ".join(errors)[:300]}
    with open(os.environ["AENV_SUITE_RESULTS"], "a") as results:
        print(json.dumps(line), file=results)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _record(report.nodeid, report.outcome, False, report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """A test has passed only if its fixtures were also set up and torn down."""
    _reports.clear()
    before = _packets()
    result = yield
    worst = min(_reports, key=lambda report: (not report.failed, not report.skipped))
    _record(item.nodeid, worst.outcome, _packets() > before, worst)
    return result
