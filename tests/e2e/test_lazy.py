"""overlaybd images load on demand, through a bounded cache."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import pytest

from harness import wait_until
from harness.images import MIB, noise, output, read_noise, start_cold
from harness.registry import build_layout


def settings(cache_mib, fill):
    return (
        f"[image.cache.remote_blocks]\nmax_size_gb = {cache_mib / 1024}\n"
        f"[ublk.overlaybd]\ndownload_enable = {str(fill).lower()}\n"
    )


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("mib", [64, pytest.param(1024, marks=pytest.mark.full)])
def test_pushed_image_is_fetched_as_it_is_read(node, new_node, registry, busybox, tmp_path, mib):
    sums = noise(tmp_path / "noise", mib // 4, 4 * MIB)
    layout = build_layout(tmp_path / "layout", [busybox, tmp_path / "noise"], env={"FROM": "image"})
    source = start_cold(node, registry.push(layout, f"plain:{mib}"))
    # Nothing flushes this before the snapshot, so it is in the guest's memory alone.
    source.files.write("/unflushed", "kept")
    image = f"{registry.host}/lazy:{mib}"
    pushed = node.cli("push", source.create_snapshot().snapshot_id, image).stdout
    assert pushed.startswith("Pushed ") and "@sha256:" in pushed
    size = sum(layer["size"] for layer in registry.manifest(image)["layers"])
    assert size >= mib * MIB

    reader = new_node(config=settings(mib / 4, fill=False))
    registry.reset()
    sandbox = start_cold(reader, image, memoryMB=128)
    assert output(sandbox, "cat /unflushed; echo $FROM") == "keptimage"
    print(f"the first command fetched {registry.blob_bytes() / size:.2%} of {size // MIB} MiB")
    assert registry.blob_bytes() <= size / 10

    peak = 0
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_noise, sandbox)
        while wait([reading], timeout=0.2).not_done:
            # A walk takes time, in which a file may be counted and then make way for another.
            with frozen(reader.block_pid("server")):
                peak = max(peak, reader.disk_use("block-cache"))
    assert reading.result() == sums
    assert mib * MIB / 8 < peak <= mib * MIB / 4

    # The daemon needs no node, and neither believes a damaged cache.
    reader.kill()
    with frozen(server := reader.block_pid("server")):
        for path in (reader.home / "block-cache").rglob("*"):
            if path.is_file() and path.stat().st_size > 100_000:
                with path.open("r+b") as file:
                    file.seek(50_000)
                    file.write(b"damage")
        os.kill(server, signal.SIGKILL)
    reader.start()
    output(sandbox, "echo 3 > /proc/sys/vm/drop_caches")
    last = sorted(sums)[-3:]
    assert output(sandbox, f"md5sum {' '.join(last)}").split()[::2] == [sums[path] for path in last]

    reader.config = settings(mib * 2, fill=True)
    reader.restart()
    sandbox.connect()
    wait_until(lambda: reader.disk_use("block-cache") >= mib * MIB, "the rest has been fetched")
