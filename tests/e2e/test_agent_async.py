"""The asynchronous SDK, which watches and streams by other calls than the synchronous one."""

import asyncio
import hashlib
import random

import pytest
from e2b import AsyncSandbox, FilesystemEventType, TimeoutException


def run(scenario):
    async def main():
        await asyncio.wait_for(scenario(await AsyncSandbox.create(timeout=900)), 300)

    asyncio.run(main())


def test_a_streamed_watch_follows_new_directories(node):
    async def scenario(sandbox):
        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir(
            "~", events.put_nowait, recursive=True, include_entry=True, timeout=0
        )

        async def until(kind, name):
            while ((event := await events.get()).type, event.name) != (kind, name):
                pass
            return event

        await sandbox.files.make_dir("a/b")
        await until(FilesystemEventType.CREATE, "a/b")
        await sandbox.files.write("a/b/file", "text")
        assert (await until(FilesystemEventType.WRITE, "a/b/file")).entry.size == 4
        await sandbox.files.remove("a/b/file")
        assert (await until(FilesystemEventType.REMOVE, "a/b/file")).entry is None
        await watch.stop()

    run(scenario)


def test_streamed_input_is_answered_before_its_stream_ends_and_deadlines_kill(node):
    async def scenario(sandbox):
        lines = asyncio.Queue()
        command = await sandbox.commands.run(
            "cat", background=True, stdin=True, on_stdout=lines.put_nowait, timeout=0
        )
        stream = sandbox.commands.stream_input(command.pid, timeout=0)
        for line in ("one\n", "two\n"):
            await stream.send(line)
            assert await lines.get() == line
        await stream.close()
        await command.close_stdin()
        assert (await command.wait()).exit_code == 0

        with pytest.raises(TimeoutException):
            await sandbox.commands.run("sleep infinity", timeout=0.5)
        while await sandbox.commands.list():
            await asyncio.sleep(0.05)

    run(scenario)


def test_a_generated_upload_is_compressed_and_comes_back_as_a_stream(node):
    chunks = [random.Random(n).randbytes(50_000) * 4 for n in range(5)]

    async def scenario(sandbox):
        async def generate():
            for chunk in chunks:
                yield chunk

        await sandbox.files.write("data", generate(), gzip=True, user="root", metadata={"a": "b"})
        info = await sandbox.files.get_info("/root/data")
        assert (info.owner, info.metadata) == ("root", {"a": "b"})
        digest = hashlib.md5()
        async for chunk in await sandbox.files.read("/root/data", format="stream", gzip=True):
            digest.update(chunk)
        assert digest.digest() == hashlib.md5(b"".join(chunks)).digest()

    run(scenario)
