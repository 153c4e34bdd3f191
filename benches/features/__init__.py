"""What users do besides starting sandboxes, small and ten times larger, beside plain tools."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ..measure import Row
from . import files, history, images, network

ROWS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "files": files.files,
    "output": files.output,
    "proxy": network.proxy,
    "egress": network.egress,
    "pull": images.pull,
    "build": images.build,
    "lists": history.lists,
    "journal": history.journal,
}
