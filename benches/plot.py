"""Draws the output of `scripts/bench --json` as an SVG: every case's ratio against its target."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape

from .measure import Row
from .targets import target_of

LEFT, WIDTH, TOP, LINE = 150, 540, 46, 19
#: The axis runs from an eighth of what the target allows to four times that, in doublings.
LOWEST, HIGHEST = -3, 2
MET, MISSED, GRID = "#2166ac", "#d6604d", "#d9d9d9"


def across(share: float) -> float:
    doublings = min(max(math.log2(share), LOWEST), HIGHEST)
    return round(LEFT + WIDTH * (doublings - LOWEST) / (HIGHEST - LOWEST), 1)


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(rows: Iterable[Row]) -> Iterator[str]:
    shares: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        if target := target_of(row.name):
            share = target.ratio / row.ratio if target.least else row.ratio / target.ratio
            shares[row.name.partition("/")[0]].append(share)
    bottom = TOP + LINE * len(shares)
    size = f'width="{LEFT + WIDTH + 30}" height="{bottom + 26}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    title = "Cost as a share of what the target allows: a dot for each case, and left is better"
    yield text(LEFT + WIDTH / 2, 20, title)
    for doublings in range(LOWEST, HIGHEST + 1):
        x, colour = across(2**doublings), GRID if doublings else "black"
        yield f'<path d="M{x} {TOP - 12}V{bottom}" stroke="{colour}"/>'
        yield text(x, bottom + 16, f"{2**doublings:g}" if doublings else "target")
    for number, (name, cases) in enumerate(shares.items()):
        y = TOP + LINE * number
        yield text(LEFT - 12, y + 4, name, "end")
        yield f'<path d="M{LEFT} {y}h{WIDTH}" stroke="{GRID}" stroke-dasharray="1 3"/>'
        for share in cases:
            colour = MET if share <= 1 else MISSED
            yield f'<circle cx="{across(share)}" cy="{y}" r="4" fill="{colour}" opacity=".75"/>'
    yield "</svg>"


if __name__ == "__main__":
    print("\n".join(draw(map(Row.parse, sys.stdin))))
