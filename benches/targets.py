"""The ratio that each row is meant to reach."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Target:
    ratio: float
    #: Whether more is better.
    least: bool = False

    def is_met_by(self, ratio: float) -> bool:
        return ratio >= self.ratio if self.least else ratio <= self.ratio

    def __str__(self) -> str:
        return f"{'≥' if self.least else '≤'} {self.ratio:g}"


#: The first pattern that matches counts.
TARGETS: dict[str, Target | None] = {
    "firecracker/snapshot_64m": Target(0.3),
    "firecracker/*": Target(1.2),
    "fresh_memory": Target(1.2),
    "create_warm": Target(0.5),
    "create_unpooled": Target(1.2),
    "wake": Target(1.2),
    "waiting/98": Target(0.0555),
    "crowd": Target(1, least=True),
    "resume_packed": Target(1.3),
    "turn_bytes/unrelated": Target(0.125),
    "turn_bytes*": Target(0.0555),
    "turn_time": Target(1.05),
    "first_start": Target(0.25),
    "template_bytes": Target(0.0666),
    "copy_tree/*": Target(1.2),
    "resume*": Target(1.2),
    "concurrent_resume": Target(1.2),
    "fork_16": Target(1.3),
    "fork_stall": Target(1.2),
    "snapshot_64m": Target(0.2),
    "snapshot_1gdisk": Target(1.5),
    "snapshot_1gmem": Target(1.3),
    "idle_memory": Target(1.1),
    "overcommit": Target(10, least=True),
    "exec": Target(1.1),
    "overhead/*": Target(2),
    "journal_append/1": Target(0.9, least=True),
    "journal_append/256": Target(1.2, least=True),
    "restart": Target(1.5),
    "control_10k/*": Target(2),
    "layer_zstd/sequential*": Target(0.7),
    "layer_zstd/*": Target(1.2),
    "layer_*": Target(1.5),
    # Its baseline leaves everything in the page cache, where `snapshot_1gdisk` forbids aenv to.
    "device/*_stream": None,
    "device/*": Target(1.2),
    "many_slots/parallel": Target(1),
    "many_*": Target(2),
    "soak/*_memory": Target(1.1),
    "soak/*_descriptors": Target(1),
    "cluster_*": Target(2),
    "gateway_exec": Target(1.15),
}


def target_of(name: str) -> Target | None:
    return next((target for pattern, target in TARGETS.items() if fnmatchcase(name, pattern)), None)
