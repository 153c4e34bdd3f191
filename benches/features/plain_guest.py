"""Runs in a guest: the least that moves bytes over a socket. A line says what to do.

`put PATH` writes the rest to a file, `get PATH` sends one, and `run PROGRAM ARG...` gives a program
the socket as its output. `fetch HOST PATH COUNT` makes so many HTTP requests, each on a connection
of its own. `put` and `fetch` answer with the number of bytes that came.
"""

import os
import shlex
import socket
import subprocess
import sys

buffer = memoryview(bytearray(1 << 20))


def drain(source: socket.socket, path: str) -> int:
    total = 0
    with open(path, "wb", buffering=0) as file:
        while count := source.recv_into(buffer):
            total += file.write(buffer[:count])
    return total


def fetch(host: str, path: str, count: int) -> int:
    address, total = socket.gethostbyname(host), 0
    for _ in range(count):
        with socket.create_connection((address, 80)) as server:
            server.sendall(f"GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
            total += drain(server, os.devnull)
    return total


def serve(client: socket.socket) -> None:
    line = client.recv(client.recv(4096, socket.MSG_PEEK).index(b"\n") + 1)
    match shlex.split(line.decode()):
        case ["put", path]:
            client.sendall(b"%d" % drain(client, path))
        case ["get", path]:
            with open(path, "rb") as file:
                client.sendfile(file)
        case ["run", *command]:
            subprocess.run(command, stdout=client.fileno(), check=True)
        case ["fetch", host, path, count]:
            client.sendall(b"%d" % fetch(host, path, int(count)))


if __name__ == "__main__":
    listener = socket.create_server(("", int(sys.argv[1])))
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as accepted:
            serve(accepted)
