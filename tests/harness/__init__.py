"""Runs real nodes for tests and benchmarks.

Call `isolate()` first. Then `Node` runs a node on this host, and `Lab` with `LabNode` runs one on
KVM and ublk inside an emulated host. Both kinds of node are an `Api`.
"""

from .api import Api, Reply
from .cluster import Cluster, Member
from .gateway import Gateway, Scheduler
from .isolation import isolate
from .lab import Lab, LabNode
from .node import Node
from .paths import aenv_binary, deps_path, npm_program, repository
from .s3 import S3
from .waiting import wait_until

__all__ = [
    "S3",
    "Api",
    "Cluster",
    "Gateway",
    "Lab",
    "LabNode",
    "Member",
    "Node",
    "Reply",
    "Scheduler",
    "aenv_binary",
    "deps_path",
    "isolate",
    "npm_program",
    "repository",
    "wait_until",
]
