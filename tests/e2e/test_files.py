"""envd's filesystem service and file transfers."""

import io
import random

import pytest
from e2b import FileNotFoundException, FilesystemEventType, FileType, InvalidArgumentException


def test_a_written_file_gets_parents_and_belongs_to_its_user(sandbox):
    written = sandbox.files.write("new dir/héllo & +.txt", "text")
    assert written.path == "/home/user/new dir/héllo & +.txt"
    assert sandbox.commands.run("cat new\\ dir/*").stdout == "text"
    info = sandbox.files.get_info(written.path)
    assert (info.type, info.size, info.owner, info.mode) == (FileType.FILE, 4, "user", 0o644)
    assert sandbox.files.write("mine", "", user="root").path == "/root/mine"
    assert sandbox.files.get_info("/root/mine").owner == "root"


def test_large_binary_files_survive_every_kind_of_upload(sandbox):
    data = random.Random(0).randbytes(5 << 20)
    sandbox.files.write("multipart", data)
    sandbox.files.write("streamed", io.BytesIO(data), use_octet_stream=True)
    sandbox.files.write("gzipped", data, gzip=True)
    for name in ("multipart", "streamed", "gzipped"):
        assert sandbox.files.read(name, format="bytes") == data


def test_files_are_written_together_listed_moved_and_removed(sandbox):
    files = sandbox.files

    def tree(depth):
        return [e.path.removeprefix("/home/user/top/") for e in files.list("top", depth=depth)]

    files.write_files([{"path": "top/b", "data": "b"}, {"path": "top/a/deep", "data": "deep"}])
    assert tree(1) == ["a", "b"]
    assert tree(2) == ["a", "a/deep", "b"]
    assert files.make_dir("top/c")
    assert not files.make_dir("top/c")
    files.rename("top/a/deep", "top/d/moved")
    files.remove("top/a")
    files.remove("top/never-there")
    assert tree(2) == ["b", "c", "d", "d/moved"]
    assert files.read("top/d/moved") == "deep"
    assert not files.exists("top/a")


def test_a_missing_file_and_a_directory_are_told_apart(sandbox):
    for operation in (sandbox.files.read, sandbox.files.get_info, sandbox.files.list):
        with pytest.raises(FileNotFoundException):
            operation("nonesuch")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.read("/etc")


def test_a_file_with_no_stated_size_is_read_whole(sandbox):
    assert sandbox.files.read("/proc/version").startswith("Linux version 6.12")


def test_metadata_is_listed_kept_by_a_move_and_replaced_by_a_write(sandbox):
    files = sandbox.files
    assert files.write("d/a", "", metadata={"Step": "1", "run": "x"}).metadata["step"] == "1"
    files.rename("d/a", "d/b")
    assert [entry.metadata for entry in files.list("d")] == [{"step": "1", "run": "x"}]
    files.write("d/b", "", metadata={"step": "2"})
    assert files.get_info("d/b").metadata == {"step": "2"}


def test_a_polled_watch_goes_on_across_a_pause(sandbox):
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched")
    sandbox.commands.run("mkdir watched/a")
    sandbox.pause()
    sandbox.connect()
    sandbox.files.rename("watched/a", "watched/b")
    assert [(event.type, event.name) for event in watch.get_new_events()] == [
        (FilesystemEventType.CREATE, "a"),
        (FilesystemEventType.RENAME, "a"),
        (FilesystemEventType.CREATE, "b"),
    ]
    assert watch.get_new_events() == []
    watch.stop()
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("nonesuch")
