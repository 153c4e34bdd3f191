"""Waiting on conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Returns the first true value of `condition`. The timeout only turns a hang into an error."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {timeout} s waiting until {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
