"""Real files to copy, taken from the workload's image: Debian's Python, Perl and git."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import standins

MIB = 1 << 20
SMALL_FILE = 16 << 10
#: What a client that reads text might change.
NOT_PLAIN = b"\r" + bytes(range(128, 256))


@contextmanager
def _image() -> Iterator[tarfile.TarFile]:
    blobs = (standins.layout("workload") / "blobs/sha256").iterdir()
    with tarfile.open(max(blobs, key=lambda blob: blob.stat().st_size), "r|gz") as archive:
        yield archive


def tree(directory: Path, count: int) -> Path:
    """Fills `directory` with so many small files, and the links that lie among them."""
    with _image() as image:
        for entry in image:
            is_small = entry.isfile() and entry.size <= SMALL_FILE
            if entry.name.startswith("./usr/") and (is_small or entry.issym()):
                entry.name = entry.name.removeprefix("./usr/")
                image.extract(entry, directory)
                if not (count := count - is_small):
                    return directory
    raise ValueError(f"the image is {count} files short")


def text(size: int) -> bytes:
    """So many bytes of Python's source."""
    found = io.BytesIO()
    with _image() as image:
        for entry in image:
            if entry.name.endswith(".py") and entry.isfile() and (file := image.extractfile(entry)):
                found.write(file.read().translate(None, NOT_PLAIN))
                if found.tell() >= size:
                    return found.getvalue()[:size]
    raise ValueError(f"the image has only {found.tell()} bytes of Python")


def layer(path: Path, size: int) -> Path:
    """Writes a plain tar file of about this size, with the image's libraries."""
    with _image() as image, tarfile.open(path, "w") as out:
        for entry in image:
            if entry.name.startswith("./usr/lib/") and not entry.islnk():
                out.addfile(entry, image.extractfile(entry) if entry.isfile() else None)
                if out.offset >= size:
                    return path
    raise ValueError(f"the image has less than {size} bytes of libraries")
