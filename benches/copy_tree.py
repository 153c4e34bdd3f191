"""`aenv upload` and `aenv download` of a directory, beside tar through the SDK."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from e2b import Sandbox

from . import corpus
from .client import LIFETIME, unpooled_node
from .measure import QUICK, Row, compare, timed

REMOTE = "/home/user/tree"


def upload_with_tar(sandbox: Sandbox, local: Path, remote: str) -> None:
    archive = subprocess.check_output(["tar", "-cC", local, "."])
    sandbox.files.write("/tmp/tree.tar", archive)
    sandbox.commands.run(f"mkdir -p {remote} && tar -xpf /tmp/tree.tar -C {remote}", timeout=0)


def download_with_tar(sandbox: Sandbox, remote: str, local: Path) -> None:
    sandbox.commands.run(f"tar -cf /tmp/tree.tar -C {remote} .", timeout=0)
    local.mkdir()
    archive = sandbox.files.read("/tmp/tree.tar", format="bytes")
    subprocess.run(["tar", "-xpC", local], input=archive, check=True)


def described(root: Path) -> dict[Path, tuple[int, bytes | str]]:
    """Each file's kind and mode, with its contents or where it leads."""

    def contents(path: Path) -> bytes | str:
        if path.is_symlink():
            return os.readlink(path)
        return b"" if path.is_dir() else path.read_bytes()

    return {it.relative_to(root): (it.lstat().st_mode, contents(it)) for it in root.rglob("*")}


def copy_tree(directory: Path) -> Iterator[Row]:
    source, copy = corpus.tree(directory / "tree", 50 if QUICK else 2000), directory / "copy"
    wanted = described(source)
    with unpooled_node(directory) as node:
        node.use()
        sandbox = Sandbox.create(timeout=LIFETIME["timeout"])

        def uploaded(upload: Callable[[], object]) -> float:
            sandbox.commands.run(f"rm -rf {REMOTE} /tmp/tree.tar; sync", timeout=0)
            return timed(upload)[0]

        def downloaded(download: Callable[[], object]) -> float:
            sandbox.commands.run("rm -f /tmp/tree.tar; sync", timeout=0)
            took, _ = timed(download)
            if described(copy) != wanted:
                raise RuntimeError("the files that came back differ from those that were sent")
            shutil.rmtree(copy)
            return took

        def upload() -> None:
            node.cli("upload", sandbox.sandbox_id, str(source), REMOTE)

        yield compare(
            "copy_tree/upload",
            lambda: uploaded(upload),
            lambda: uploaded(lambda: upload_with_tar(sandbox, source, REMOTE)),
            samples=7,
        )
        # So the downloads check aenv's upload too.
        uploaded(upload)
        yield compare(
            "copy_tree/download",
            lambda: downloaded(lambda: node.cli("download", sandbox.sandbox_id, REMOTE, str(copy))),
            lambda: downloaded(lambda: download_with_tar(sandbox, REMOTE, copy)),
            samples=7,
        )
