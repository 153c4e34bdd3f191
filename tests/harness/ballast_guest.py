"""Runs inside a guest, and uses, changes, frees and checks much memory on request.

Memory is handled in chunks of 1 MiB. A chunk is random bytes, with its number and version stamped
on every page. So a change costs an emulated guest one store a page, and leaves no page as it was.
`POST /ACTION/NUMBER/...` calls the function of that name, and answers with its result.
"""

import mmap
import os
import select
import socket
from array import array

MIB = 1 << 20
PAGE = 4096
CHUNKS = 2048
PORT = 8001
MAP_NORESERVE = 0x4000
#: The host gets memory back only in large blocks, so the churn frees this many chunks at once.
FREED_AT_ONCE = 8

memory = mmap.mmap(-1, CHUNKS * MIB, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
view = memoryview(memory)
noise = mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE)
noise[:] = os.urandom(MIB)
disk = os.open("ballast.data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
#: The stamp of each chunk that is in use, and whether it lies on noise or on zeros.
held: dict[int, tuple[int, bool]] = {}
version = 0
churning = 0


def part(chunk: int) -> memoryview:
    return view[chunk * MIB : (chunk + 1) * MIB]


def put_stamp(target: memoryview, stamp: int) -> None:
    target.cast("Q")[:: PAGE // 8] = array("Q", [stamp]) * (MIB // PAGE)


def change(first: int, count: int, step: int = 1) -> None:
    global version
    version += 1
    for chunk in range(first, first + count * step, step):
        held[chunk] = (version << 16 | chunk, chunk in held and held[chunk][1])
        put_stamp(part(chunk), held[chunk][0])


def fill(first: int, count: int) -> None:
    for chunk in range(first, first + count):
        part(chunk)[:] = noise
        held[chunk] = (0, True)
    change(first, count)


def load(chunk: int) -> None:
    """Has the VMM write the chunk, and not the guest's processor."""
    os.preadv(disk, [part(chunk)], 0)
    held[chunk] = (0, True)


def free(first: int, count: int) -> None:
    memory.madvise(mmap.MADV_DONTNEED, first * MIB, count * MIB)
    for chunk in range(first, first + count):
        held.pop(chunk, None)


def store(count: int) -> None:
    """Writes this many MiB to the disk, past the guest's cache."""
    for first in range(0, count, 4):
        os.pwritev(disk, [noise] * min(4, count - first), first * MIB)


def churn(count: int) -> None:
    """Keeps the first `count` chunks changing between requests."""
    global churning
    store(1)
    churning = count


def churn_once() -> None:
    action, chunk = os.urandom(1)[0] % 32, int.from_bytes(os.urandom(2)) % churning
    if action == 0:
        free(chunk - chunk % FREED_AT_ONCE, FREED_AT_ONCE)
    elif action < 8:
        load(chunk)
    elif action < 16:
        fill(chunk, 1)
    else:
        change(chunk, 1)


def check() -> list[int]:
    """The chunks that do not hold what they should."""
    wrong = []
    for chunk, (stamp, on_noise) in held.items():
        expected = bytearray(noise) if on_noise else bytearray(MIB)
        if stamp:
            put_stamp(memoryview(expected), stamp)
        if expected != part(chunk):
            wrong.append(chunk)
    return wrong


def answer(connection: socket.socket) -> None:
    action, *numbers = connection.recv(65536).decode().split(" ")[1][1:].split("/")
    body = repr(globals()[action](*map(int, numbers)) or [])
    head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())


def main() -> None:
    server = socket.create_server(("", PORT))
    while True:
        if not select.select([server], [], [], 0.02 if churning else None)[0]:
            churn_once()
            continue
        try:
            with server.accept()[0] as connection:
                connection.settimeout(5)
                answer(connection)
        except (ConnectionError, TimeoutError, IndexError):
            pass  # The caller is gone.


main()
