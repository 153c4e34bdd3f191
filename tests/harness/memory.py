"""Making memory short for one node, inside cgroups of its own."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from e2b import Sandbox

from . import procfs
from .api import Api
from .node import Node, remains
from .waiting import wait_until
from .witness import LIFETIME

#: Fills memory with pages that all differ, waits for a line, and then checks every byte.
HOG = """
import mmap, sys
mib, seed = int(sys.argv[1]), sys.argv[2].encode()
def page(n): return (seed + b"%8d" % n).ljust(64) * 64
memory = mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE)
for n in range(mib << 8): memory.write(page(n))
print("filled", flush=True)
word = input()
memory.seek(0)
print(word, sum(memory.read(4096) == page(n) for n in range(mib << 8)) >> 8)
"""


def set_limit(cgroup: Path, mib: int) -> None:
    (file,) = filter(Path.exists, (cgroup / "memory.max", cgroup / "memory.limit_in_bytes"))
    file.write_text(str(mib << 20))


def limit_vmms(node: Node, mib: int) -> None:
    """Sets the limit of all VMMs together, until the node has had none or is restarted."""
    homes = (it for it in node.cgroups(with_parents=True) if it.name == node.cgroup_name)
    (cgroup,) = (it for it in homes if (it / "memory.stat").exists())
    set_limit(cgroup, mib)


class ContainedNode(Node):
    """One that has only its container's memory."""

    container: Path

    def cgroups(self, *, with_parents: bool = False) -> list[Path]:
        homes = list(self.container.glob(f"**/{self.cgroup_name}"))
        inside = [child for it in homes for child in it.glob("*/")] + homes * with_parents
        return inside + super().cgroups(with_parents=with_parents)

    def _program(self) -> list[str]:
        enter = 'echo $$ >"$0/node/cgroup.procs" && exec "$@"'
        return ["sh", "-c", enter, str(self.container), *super()._program()]


@contextmanager
def contained(directory: Path, mib: int, config: str = "") -> Iterator[ContainedNode]:
    members = (line.split(":", 2) for line in procfs.read(os.getpid(), "cgroup").splitlines())
    own = {names: Path("/sys/fs/cgroup", names, path.lstrip("/")) for _, names, path in members}
    node = ContainedNode(directory, config=config)
    node.container = own.get("memory", own.get("", Path()).parent) / f"test-{node.cgroup_name}"
    (node.container / "node").mkdir(parents=True)
    try:
        set_limit(node.container, mib)
        with node:
            node.use()
            yield node
    finally:
        print(node.log()[-4000:], file=sys.stderr)
        for it in (node.container / "node", node.container):
            wait_until(lambda it=it: not remains(it), "the container is gone")  # type: ignore[misc]


class Hog:
    """A command that takes `mib` of its guest's memory, and whose stream stays open meanwhile."""

    def __init__(self, sandbox: Sandbox, mib: int) -> None:
        self.sandbox, self.mib = sandbox, mib
        command = f"python3 -c '{HOG}' {mib} {sandbox.sandbox_id}"
        self.command = sandbox.commands.run(command, background=True, stdin=True, timeout=0)

    def await_filled(self) -> None:
        output = iter(self.command)
        while not (next(output)[0] or "").endswith("\n"):
            pass

    def check(self) -> None:
        self.sandbox.commands.send_stdin(self.command.pid, "whole\n")
        assert self.command.wait().stdout == f"filled\nwhole {self.mib}\n"


def outgrow(sandboxes: Sequence[Sandbox], mib: int) -> None:
    """Has all of them hold `mib` at one time, and then read it back."""
    with ThreadPoolExecutor(len(sandboxes)) as pool:
        hogs = list(pool.map(lambda it: Hog(it, mib), sandboxes))
        list(pool.map(Hog.await_filled, hogs))
        list(pool.map(Hog.check, hogs))


def crowd(count: int) -> list[Sandbox]:
    return [Sandbox.create(timeout=LIFETIME) for _ in range(count)]


def events(node: Api, sandbox: Sandbox, kind: str) -> list[Any]:
    reply = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}/events")
    return [it for it in reply.json() if it["kind"] == kind]


def is_asleep(node: Api, sandbox: Sandbox) -> bool:
    return bool(node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["asleep"])


def await_sleep(node: Api, sandbox: Sandbox) -> None:
    """Until its VMM is gone, and it is not about to be woken again."""

    def rests() -> bool:
        history = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}/events").json()
        steps = [it for it in history if it["kind"].startswith(("sleep", "slept", "wake", "woke"))]
        return bool(steps) and steps[-1]["kind"] == "slept" and "idle" in steps[-2]

    wait_until(rests, "it is asleep", 600)


def check_timers(node: Api, sandbox: Sandbox, seconds: int, meanwhile: Callable[[], None]) -> None:
    """A timer in the background wakes its guest, whose clocks have run on as the host's has."""
    date, uptime = "date +%s.%N", "cut -d' ' -f1 /proc/uptime"
    script = f"({date}; {uptime}; sleep {seconds}; {uptime}; {date}) >times 2>&1 &"
    sandbox.commands.run(script, timeout=0)
    await_sleep(node, sandbox)
    wakes = len(events(node, sandbox, "woke"))
    meanwhile()
    wait_until(lambda: len(events(node, sandbox, "woke")) > wakes, "its timer wakes it", 600)
    await_sleep(node, sandbox)
    began, up_then, up_later, ended = map(float, sandbox.files.read("times").split())
    # Had its clock stood still, it would be late by most of its length.
    assert seconds <= up_later - up_then <= ended - began + 0.1 < 1.4 * seconds
    before, guest = time.time(), float(sandbox.commands.run("date +%s.%N", timeout=0).stdout)
    assert before - 1 < guest < time.time() + 1
