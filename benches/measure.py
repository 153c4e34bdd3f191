"""Measuring something beside its baseline."""

import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Self, TypeVar

from .counts import Counters

T = TypeVar("T")

#: A sliver of the work, which shows only that the rows run.
QUICK = os.environ.get("AENV_BENCH_QUICK") == "1"
MOST_SAMPLES = int(os.environ.get("AENV_BENCH_SAMPLES") or sys.maxsize)
#: Only a host that does nothing else gives counts that mean something.
COUNTERS = Counters() if os.environ.get("AENV_BENCH_COUNTS") == "1" else None
#: What they have counted within `timed`.
_counted: Counter[str] = Counter()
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
        mine, floor = median(ours), median(baseline)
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
    before, start = COUNTERS.read() if COUNTERS else {}, time.perf_counter()
    result = work()
    elapsed = (time.perf_counter() - start) * 1000
    if COUNTERS:
        _counted.update(COUNTERS.read())
        _counted.subtract(before)
    return elapsed, result


def compare(
    name: str, ours: Callable[[], float], baseline: Callable[[], float], *, samples: int
) -> Row:
    """Medians of samples taken in turn, so that a busy host slows both. One pair warms up."""

    def sample(side: Callable[[], float]) -> dict[str, float]:
        _counted.clear()
        return {"ms": side(), **_counted}

    samples = min(samples, MOST_SAMPLES)
    count = 1 if QUICK else samples + 1
    sides = [
        *zip(*[(sample(ours), sample(baseline)) for _ in range(count)][-samples:], strict=True)
    ]
    mine, floor = ({key: [it[key] for it in side] for key in side[0]} for side in sides)
    counts = (f"{key} {median(mine[key]):g} and {median(floor[key]):g}" for key in _counted)
    return Row.of_samples(name, mine["ms"], floor["ms"], note=", ".join(counts) or None)
