"""What the whole host does during a measurement. Emulation distorts times, and not these."""

import ctypes
import fcntl
import os
import struct
from pathlib import Path

EVENTS = Path("/sys/kernel/tracing/events")
#: The kernel's tracepoint for each count, and a filter.
TRACEPOINTS = {
    "FUSE requests": ("fuse/fuse_request_send", None),
    # The major number of devices that have none of their own.
    "ublk requests": ("block/block_rq_issue", f"dev >= {259 << 20}"),
    "fsyncs": ("ext4/ext4_sync_file_enter", None),
}
PERF_EVENT_OPEN, TRACEPOINT, SET_FILTER = 298, 2, 0x40082406
LIBC = ctypes.CDLL(None, use_errno=True)


class Counters:
    """They need root, Linux 6.12, and tracefs mounted."""

    def __init__(self) -> None:
        cores = os.sched_getaffinity(0)
        self._descriptors = {
            name: [_open(*point, core) for core in cores] for name, point in TRACEPOINTS.items()
        }

    def read(self) -> dict[str, int]:
        counts = {
            name: sum(struct.unpack("Q", os.read(it, 8))[0] for it in descriptors)
            for name, descriptors in self._descriptors.items()
        }
        memory = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
        return counts | {"faults": int(memory["pgfault"])}


def _open(tracepoint: str, only: str | None, core: int) -> int:
    number = int((EVENTS / tracepoint / "id").read_text())
    attributes = struct.pack("IIQ48x", TRACEPOINT, 64, number)
    descriptor: int = LIBC.syscall(PERF_EVENT_OPEN, attributes, -1, core, -1, 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot count {tracepoint}")
    os.set_inheritable(descriptor, False)
    if only:
        fcntl.ioctl(descriptor, SET_FILTER, only.encode() + b"\0")
    return descriptor
