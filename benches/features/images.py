"""Pulls and builds, beside skopeo and tar, and the same steps by hand."""

import itertools
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

from e2b import Sandbox

from harness import Node, images, standins
from harness.registry import Registry, build_layout

from .. import corpus
from ..client import unpooled_node
from ..copy_tree import upload_with_tar
from ..measure import Row, compare, timed
from .cases import case, sizes

FILES_A_STEP = 200


def pull(directory: Path) -> Iterator[Row]:
    with Registry(directory / "registry") as registry, unpooled_node(directory) as node:
        for mib in sizes(10):
            yield pulled(node, registry, directory / f"{mib}m", mib)


def pulled(node: Node, registry: Registry, directory: Path, mib: int) -> Row:
    directory.mkdir()
    layer, pushed = corpus.layer(directory / "layer.tar", mib * corpus.MIB), list[str]()

    def ours() -> float:
        # One more empty file makes it a layer that the node has not seen.
        with tarfile.open(layer, "a") as archive:
            archive.addfile(tarfile.TarInfo(f"version{len(pushed)}"))
        layout = build_layout(directory / "layout", [layer])
        pushed.append(registry.push(layout, f"libraries{mib}:{len(pushed)}"))
        shutil.rmtree(layout)
        took, answer = timed(lambda: images.pull(node, pushed[-1]))
        if "image" not in answer:
            raise RuntimeError(answer)
        return took

    def plain() -> float:
        (out := directory / "out").mkdir()
        copy = ["skopeo", "--insecure-policy", "copy", "--quiet", "--src-tls-verify=false"]
        blob = registry.manifest(pushed[-1])["layers"][0]["digest"].removeprefix("sha256:")
        commands = [*copy, f"docker://{pushed[-1]}", "dir:image"], ["tar", "-xzf", f"image/{blob}"]
        took, _ = timed(lambda: [subprocess.run(it, cwd=out, check=True) for it in commands])
        shutil.rmtree(out)
        return took

    return compare(f"pull/{mib}m", ours, plain, samples=3)


def build(directory: Path) -> Iterator[Row]:
    with Registry(directory / "registry") as registry, unpooled_node(directory) as node:
        image = registry.push(standins.layout("workload"), "workload:1")
        images.pull(node, image)
        for steps in sizes(1):
            yield from built(node, image, directory / f"context{steps}", steps)


def built(node: Node, image: str, context: Path, steps: int) -> Iterator[Row]:
    source = corpus.tree(context / "tree", steps * FILES_A_STEP)
    commands = [f"ls /app/* >/app/step{number}" for number in range(steps)]
    lines = [f"FROM {image}", "COPY tree /app", *(f"RUN {command}" for command in commands)]
    (context / "Dockerfile").write_text("\n".join(lines))
    names = (f"built-{steps}-{number}" for number in itertools.count())

    def ours(*flags: str) -> None:
        node.cli("build", str(context), "--name", next(names), "--memory", "256", *flags)

    def by_hand() -> None:
        sandbox = images.start_cold(node, image)
        upload_with_tar(sandbox, source, "/app")
        for command in commands:
            sandbox.commands.run(command, timeout=0)
        keep(sandbox)

    def unchanged() -> None:
        subprocess.run("tar -c . | sha256sum >/dev/null", shell=True, cwd=context, check=True)
        keep(images.start_cold(node, image))

    size = f"{steps}_steps"
    yield case(None, f"build/fresh_{size}", lambda: ours("--no-cache"), by_hand, samples=3)
    yield case(None, f"build/cached_{size}", ours, unchanged, samples=3)


def keep(sandbox: Sandbox) -> None:
    sandbox.create_snapshot()
    sandbox.kill()
