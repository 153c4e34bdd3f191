"""Timing a case at two sizes."""

import resource
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from harness import Node

from ..measure import QUICK, Row, compare, timed

T = TypeVar("T")


def sizes(small: int, *, quick: int = 1) -> list[int]:
    return [quick] if QUICK else [small, 10 * small]


def client_seconds() -> float:
    """The processor time of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds_of(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            # The clock that `clock_getcpuclockid` gives, which Python lacks.
            total += time.clock_gettime(~pid << 3 | 2)
    return total


def case(
    node: Node | None,
    name: str,
    ours: Callable[[], T],
    plain: Callable[[], T],
    *,
    gives: T | None = None,
    before: Callable[[], object] = lambda: None,
    samples: int = 5,
) -> Row:
    """Times both in turn, each after `before`. With `gives`, each has to return that.

    The note has the processor time of the client, and of the node with its guests. Give no node
    if its processes come and go.
    """
    pids = node.processes() if node else set()
    used: dict[object, list[tuple[float, float]]] = {ours: [], plain: []}

    def sample(work: Callable[[], T]) -> float:
        before()
        client, server = client_seconds(), seconds_of(pids)
        took, result = timed(work)
        used[work].append((client_seconds() - client, seconds_of(pids) - server))
        if gives is not None and result != gives:
            raise RuntimeError(f"{name} gave {str(result)[:200]}, not {str(gives)[:200]}")
        return took

    def medians(side: int) -> str:
        found = (statistics.median(it[side] for it in all_) for all_ in used.values())
        return " and ".join(f"{1000 * seconds:.0f}" for seconds in found)

    row = compare(name, lambda: sample(ours), lambda: sample(plain), samples=samples)
    return (
        replace(row, note=f"processor ms: client {medians(0)}, node {medians(1)}") if node else row
    )
