"""Files and commands' output, beside the same bytes over a plain socket."""

import io
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from e2b.sandbox.filesystem.filesystem import WriteEntry

from harness import Node

from .. import corpus
from ..client import unpooled_node
from ..measure import QUICK, Row
from .cases import case, sizes
from .plain import Guest

FILE, TREE = "/home/user/file", "/home/user/tree"


def files(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory) as node:
        guest = Guest(node)
        for mib in sizes(2):
            yield from one_file(node, guest, directory / "file", mib)
        for count in sizes(100, quick=10):
            yield from many_files(
                node, guest, corpus.tree(directory / f"tree{count}", count), count
            )


def one_file(node: Node, guest: Guest, local: Path, mib: int) -> Iterator[Row]:
    data, sdk = corpus.text(mib * corpus.MIB), guest.sandbox.files
    local.write_bytes(data)

    def remove() -> None:
        sdk.remove(FILE)

    yield case(
        node,
        f"files/write_{mib}m",
        lambda: sdk.write(FILE, data),
        lambda: guest.ask(f"put {FILE}", data),
        before=remove,
    )
    yield case(
        node,
        f"files/upload_{mib}m",
        lambda: node.cli("upload", guest.id, str(local), FILE),
        lambda: guest.ask(f"put {FILE}", local.read_bytes()),
        before=remove,
    )
    yield case(
        node,
        f"files/read_{mib}m",
        lambda: bytes(sdk.read(FILE, format="bytes")),
        lambda: guest.ask(f"get {FILE}"),
        gives=data,
    )
    yield case(
        node,
        f"files/download_{mib}m",
        lambda: node.cli("download", guest.id, FILE, str(local)),
        lambda: local.write_bytes(guest.ask(f"get {FILE}")),
        before=local.unlink,
    )


def many_files(node: Node, guest: Guest, local: Path, count: int) -> Iterator[Row]:
    sdk = guest.sandbox.files
    paths = [path for path in local.rglob("*") if not path.is_symlink() and path.is_file()]
    contents = {str(path.relative_to(local)): path.read_bytes() for path in paths}
    entries = [WriteEntry(path=f"{TREE}/{name}", data=data) for name, data in contents.items()]

    def untar() -> None:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, data in contents.items():
                (entry := tarfile.TarInfo(f"tree/{name}")).size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        guest.ask("put /tmp/tree.tar", packed.getvalue())
        guest.ask("run tar -xf /tmp/tree.tar -C /home/user")

    yield case(
        node,
        f"files/write_{count}_files",
        lambda: sdk.write_files(entries),
        untar,
        before=lambda: sdk.remove(TREE),
    )
    yield case(
        node,
        f"files/list_{count}_files",
        lambda: len(sdk.list(TREE, depth=100)),
        lambda: guest.ask(f"run find {TREE} -mindepth 1 -ls").count(b"\n"),
        gives=int(guest.run(f"find {TREE} -mindepth 1 | wc -l")),
    )


def output(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory) as node:
        guest = Guest(node)
        # The agent keeps the last 8 MiB of output, and a guest's first touch of memory is slow.
        guest.sandbox.files.write(FILE, corpus.text(corpus.MIB))
        for _ in range(0 if QUICK else 9):
            guest.run(f"cat {FILE}")
        for mib in sizes(2):
            yield from printed(node, guest, f"{mib}m", corpus.text(mib * corpus.MIB), "cat")
        # A write for each line, as from a test runner.
        for count in sizes(2000, quick=100):
            lines = b"".join(corpus.text(corpus.MIB).splitlines(keepends=True)[:count])
            yield from printed(node, guest, f"{count}_lines", lines, "grep --line-buffered ^")


def printed(node: Node, guest: Guest, size: str, data: bytes, program: str) -> Iterator[Row]:
    guest.sandbox.files.write(FILE, data)
    command = f"{program} {FILE}"

    def plain(command: str) -> Callable[[], str]:
        return lambda: guest.ask(f"run {command}").decode()

    # The SDK runs a login shell.
    in_shell = plain(f"bash -l -c '{command}'")
    yield case(
        node, f"output/sdk_{size}", lambda: guest.run(command), in_shell, gives=data.decode()
    )
    yield case(
        node,
        f"output/exec_{size}",
        lambda: node.cli("exec", guest.id, "--", *command.split()).stdout,
        plain(command),
        gives=data.decode(),
    )
