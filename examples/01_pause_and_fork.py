"""Pauses, resumes, forks and snapshots a sandbox with E2B's SDK, and checks each result.

It needs a node, named by E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY. `scripts/quickstart`
provides one.
"""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from e2b import Sandbox, SandboxNotFoundException

TTL = 900

# The count exists only in this process's memory. Each connection gets the next number.
COUNTER = """
import itertools, socket
server = socket.create_server(("127.0.0.1", 7000))
print("listening", flush=True)
for count in itertools.count(1):
    with server.accept()[0] as connection:
        connection.sendall(b"%d" % count)
"""


def start_counter(sandbox: Sandbox) -> None:
    sandbox.files.write("counter.py", COUNTER)
    process = sandbox.commands.run("python counter.py", background=True, timeout=0)
    next(iter(process))
    process.disconnect()


def count(sandbox: Sandbox) -> int:
    return int(sandbox.commands.run("cat </dev/tcp/127.0.0.1/7000").stdout)


def state_after_expiry(sandbox: Sandbox) -> str:
    sandbox.set_timeout(1)
    try:
        while (state := sandbox.get_info().state.value) == "running":
            time.sleep(0.1)
    except SandboxNotFoundException:
        return "killed"
    return str(state)


def expect(actual: object, expected: object) -> None:
    if actual != expected:
        raise RuntimeError(f"expected {expected!r}, found {actual!r}")


@contextmanager
def step(title: str) -> Iterator[None]:
    print(f"{title:<68}", end="", flush=True)
    start = time.monotonic()
    yield
    print(f"{time.monotonic() - start:6.2f} s")


def story(forks: int, cleanup: ExitStack) -> None:
    with step("Create a sandbox from `base`"):
        parent = cleanup.enter_context(Sandbox.create("base", timeout=TTL))

    with step("Write a file, and start a counter in a Python process"):
        parent.files.write("owner.txt", "parent")
        start_counter(parent)
        expect([count(parent), count(parent)], [1, 2])

    with step("Pause"):
        parent.pause()
        expect(parent.get_info().state.value, "paused")

    with step("Resume: the counter goes on to 3"):
        parent.connect(timeout=TTL)
        expect(count(parent), 3)

    with step(f"Fork into {forks}"):
        children = []
        for child in parent.fork(count=forks, timeout=TTL):
            if isinstance(child, Exception):
                raise child
            children.append(cleanup.enter_context(child))

    with step("Each child counts 4 and 5 by itself, and has a disk of its own"):
        for child in children:
            expect([count(child), count(child)], [4, 5])
            expect(child.files.read("owner.txt"), "parent")
            child.files.write("owner.txt", child.sandbox_id)
        for child in children:
            expect(child.files.read("owner.txt"), child.sandbox_id)

    with step("The parent runs on, untouched, and counts 4"):
        expect(count(parent), 4)
        expect(parent.files.read("owner.txt"), "parent")

    with step("Take a named snapshot"):
        name = f"counter-{parent.sandbox_id}"
        snapshot = parent.create_snapshot(name=name)
        cleanup.callback(Sandbox.delete_snapshot, snapshot.snapshot_id)

    with step("Start a sandbox from it: the counter goes on to 5"):
        copy = Sandbox.create(name, timeout=TTL, lifecycle={"on_timeout": "kill"})
        cleanup.enter_context(copy)
        expect(count(copy), 5)

    with step("Let the parent's time run out: it is paused"):
        expect(state_after_expiry(parent), "paused")

    with step("Let the copy's run out: it asked to be killed instead"):
        expect(state_after_expiry(copy), "killed")

    with step("Kill everything"):
        cleanup.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=16, choices=range(1, 21), metavar="1..20")
    forks = parser.parse_args().forks
    # Without these the SDK would talk to E2B's hosted service.
    for variable in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"):
        if not os.environ.get(variable):
            parser.error(f"{variable} is not set")
    with ExitStack() as cleanup:
        story(forks, cleanup)


if __name__ == "__main__":
    main()
