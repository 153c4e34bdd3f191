"""Measuring something beside its baseline."""

import json
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Self, TypeVar

T = TypeVar("T")

#: A sliver of the work, which shows only that the rows run.
QUICK = os.environ.get("AENV_BENCH_QUICK") == "1"
#: With fewer samples, a 99th percentile is little more than the maximum.
ENOUGH_FOR_P99 = 200


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    baseline: float
    ratio: float
    unit: str
    ours_p99: float | None = None
    baseline_p99: float | None = None
    #: What a reader needs beside the figures, such as a rate.
    note: str | None = None

    @classmethod
    def of(
        cls, name: str, ours: float, baseline: float, unit: str, note: str | None = None
    ) -> Self:
        return cls(name, ours, baseline, ours / baseline, unit, note=note)

    @classmethod
    def of_samples(
        cls,
        name: str,
        ours: Sequence[float],
        baseline: Sequence[float],
        unit: str = "ms",
        note: str | None = None,
    ) -> Self:
        mine, floor = statistics.median(ours), statistics.median(baseline)
        return cls(name, mine, floor, mine / floor, unit, p99(ours), p99(baseline), note)

    @classmethod
    def parse(cls, line: str) -> Self:
        return cls(**json.loads(line))

    def json(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        short = {n: float(f"{v:.4g}") for n, v in fields.items() if isinstance(v, float)}
        return json.dumps(fields | short)


def p99(samples: Sequence[float]) -> float | None:
    if len(samples) < ENOUGH_FOR_P99:
        return None
    return sorted(samples)[math.ceil(len(samples) * 0.99) - 1]


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """The milliseconds that `work` took, and its result."""
    start = time.perf_counter()
    result = work()
    return (time.perf_counter() - start) * 1000, result


def compare(
    name: str, ours: Callable[[], float], baseline: Callable[[], float], *, samples: int
) -> Row:
    """Medians of samples taken in turn, so that a busy host slows both. One pair warms up."""
    count = 1 if QUICK else samples + 1
    pairs = [(ours(), baseline()) for _ in range(count)][-samples:]
    mine, floor = zip(*pairs, strict=True)
    return Row.of_samples(name, mine, floor)
