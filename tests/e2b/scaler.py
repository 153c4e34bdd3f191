"""A pytest plugin that gives a test `AENV_SUITE_SCALE` times as long, for emulated guests.

Lifetimes and sleeps grow together, so a test that sleeps until its sandbox has expired still does.
A command's own deadline stays, since the tests set it against a `sleep` in the guest.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import httpx
import pytest
from e2b import Sandbox
from e2b.sandbox_sync.sandbox_api import SandboxApi

SCALE = int(os.environ["AENV_SUITE_SCALE"])
_sleep = time.sleep


def _scaled_sleep(seconds: float) -> None:
    """Only the tests' sleeps are scaled, not the SDK's polling."""
    in_test = sys._getframe(1).f_code.co_filename.startswith(os.path.abspath("tests"))
    _sleep(seconds * SCALE if in_test else seconds)


def _scaling_timeout(function: Callable[..., Any]) -> Callable[..., Any]:
    def scaled(*args: Any, **options: Any) -> Any:
        if isinstance(options.get("timeout"), int | float):
            options["timeout"] *= SCALE
        return function(*args, **options)

    return scaled


def pytest_configure() -> None:
    patch = pytest.MonkeyPatch()
    patch.setattr(time, "sleep", _scaled_sleep)
    patch.setattr(Sandbox, "create", staticmethod(_scaling_timeout(Sandbox.create)))
    for name in ("_cls_set_timeout", "_cls_fork"):
        patch.setattr(SandboxApi, name, staticmethod(_scaling_timeout(getattr(SandboxApi, name))))
    patch.setattr(httpx, "get", _scaling_timeout(httpx.get))
    patch.setattr(httpx.Client, "get", _scaling_timeout(httpx.Client.get))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        marker = item.get_closest_marker("timeout")
        limit = marker.args[0] if marker else float(config.getini("timeout"))
        item.add_marker(pytest.mark.timeout(limit * SCALE), append=False)
