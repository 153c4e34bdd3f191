"""Runs inside a guest, and can tell whether that guest has been corrupted.

It keeps rewriting pages, each both in memory and on the disk, past the guest's cache. A page's
bytes follow from its number and version, so a lost write, or memory and a disk from two different
instants, shows as a mismatch. `POST /NOTE` also remembers a note. `GET /` checks every page.
"""

import hashlib
import json
import mmap
import os
import random
import socket

PAGE = 4096
PAGES = 128
PORT = 8000

versions = [0] * PAGES
notes: list[str] = []
memory = mmap.mmap(-1, PAGES * PAGE, flags=mmap.MAP_PRIVATE)
disk = os.open("witness.data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)


def expected(page: int) -> bytes:
    # Every fourth version is all zeros, which a snapshot stores in another way.
    if versions[page] % 4 == 3:
        return bytes(PAGE)
    return hashlib.md5(f"{page} {versions[page]}".encode()).digest() * (PAGE // 16)


def rewrite(page: int) -> None:
    versions[page] += 1
    view = memoryview(memory)[page * PAGE : (page + 1) * PAGE]
    view[:] = expected(page)
    os.pwrite(disk, view, page * PAGE)


def report() -> dict[str, object]:
    wanted = b"".join(map(expected, range(PAGES)))
    with mmap.mmap(-1, PAGES * PAGE) as stored:
        os.preadv(disk, [stored], 0)
        whole = {"memory": memory[:] == wanted, "disk": stored[:] == wanted}
    return {**whole, "notes": notes, "writes": sum(versions)}


def answer(connection: socket.socket) -> None:
    method, path, _ = connection.recv(65536).decode().split(" ", 2)
    if method == "POST" and path[1:] not in notes:
        notes.append(path[1:])
        for page in random.sample(range(PAGES), 8):
            rewrite(page)
    body = json.dumps(report() if method == "GET" else {})
    head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())


def main() -> None:
    for page in range(PAGES):
        rewrite(page)
    server = socket.create_server(("", PORT))
    server.settimeout(0.1)
    while True:
        rewrite(random.randrange(PAGES))
        try:
            with server.accept()[0] as connection:
                connection.settimeout(5)
                answer(connection)
        except (OSError, ValueError):
            pass  # Nobody called, or the caller is gone.


main()
