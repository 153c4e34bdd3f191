"""Measuring something beside its baseline."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    baseline: float
    ratio: float
    unit: str


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """The milliseconds that `work` took, and its result."""
    start = time.perf_counter()
    result = work()
    return (time.perf_counter() - start) * 1000, result


def compare(
    name: str, ours: Callable[[], float], baseline: Callable[[], float], *, samples: int
) -> Row:
    """Medians of samples taken in turn, so that a busy host slows both. One pair warms up."""
    pairs = [(ours(), baseline()) for _ in range(samples + 1)][1:]
    mine, floor = (statistics.median(times) for times in zip(*pairs, strict=True))
    return Row(name, round(mine, 1), round(floor, 1), round(mine / floor, 2), "ms")
