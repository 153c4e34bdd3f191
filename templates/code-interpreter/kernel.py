"""One Jupyter kernel, and its output as the lines that `e2b-code-interpreter` reads."""

import asyncio
import contextlib
import queue
import re
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

Line = dict[str, Any]

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_START_TIMEOUT = 300
# Every sandbox from the template begins with the same kernel, and so with the same seeds.
_RESEED = """
import random, sys
random.seed()
if "numpy.random" in sys.modules:
    sys.modules["numpy.random"].seed()
"""


def kernel_for(language: str) -> str | None:
    """The name of the installed kernel for a language."""
    specs = KernelSpecManager().get_all_specs()
    return next((n for n, it in specs.items() if it["spec"]["language"].lower() == language), None)


class Kernel:
    """Runs one cell at a time, in the order of their arrival."""

    def __init__(self, name: str, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._sockets = tempfile.TemporaryDirectory(prefix="kernel-")
        self._manager = AsyncKernelManager(
            kernel_name=name, transport="ipc", ip=f"{self._sockets.name}/socket"
        )
        self._turn = asyncio.Lock()
        self._is_fresh = True
        self._is_closed = False
        self._sandbox_env: Mapping[str, str] = {}

    async def start(self) -> None:
        await self._manager.start_kernel(cwd=self.cwd)
        await self._attach()

    async def restart(self) -> None:
        """Ends the cell that is running, and forgets all state."""
        await self._kill()
        async with self._turn:
            await self._revive()

    async def close(self) -> None:
        self._is_closed = True
        await self._kill()
        async with self._turn:
            self._client.stop_channels()
            await self._manager.shutdown_kernel(now=True)
            self._sockets.cleanup()

    async def quietly(self, code: str) -> None:
        """Runs Python that leaves no output, no variable and no trace in the history."""
        if self.language == "python":
            await self._follow(self._client.execute(f"exec({code!r}, {{}})", silent=True))

    async def execute(
        self,
        code: str,
        *,
        sandbox_env: Mapping[str, str],
        cell_env: Mapping[str, str],
        emit: Callable[[Line], Awaitable[None]],
        abandoned: asyncio.Event,
    ) -> None:
        """Runs a cell, and interrupts it once it is `abandoned`."""
        async with self._turn:
            if abandoned.is_set():
                return
            try:
                await self._prepare(sandbox_env, cell_env)
                cell = self._client.execute(code, allow_stdin=False, stop_on_error=False)
                interrupting = asyncio.create_task(self._interrupt(abandoned))
                try:
                    await self._follow(cell, emit)
                finally:
                    interrupting.cancel()
                if cell_env:
                    await self.quietly("import os\nos.environ.restore()")
            except ChildProcessError as error:
                await emit(_error("DeadKernelError", str(error), []))
                await self._revive()

    async def _prepare(self, sandbox_env: Mapping[str, str], cell_env: Mapping[str, str]) -> None:
        if self._is_closed:
            raise ChildProcessError("the context was removed")
        code = _RESEED if self._is_fresh else ""
        if changed := {k: v for k, v in sandbox_env.items() if self._sandbox_env.get(k) != v}:
            code += f"import os\nos.environ.update({changed!r})\n"
        if cell_env:
            # Only the kernel knows the old values, and it keeps them out of the cell's namespace.
            code += (
                f"import os\nnew = {dict(cell_env)!r}\n"
                "old = {name: os.environ[name] for name in new if name in os.environ}\n"
                "os.environ.restore = lambda: "
                "([os.environ.pop(name, None) for name in new], os.environ.update(old))\n"
                "os.environ.update(new)\n"
            )
        self._is_fresh, self._sandbox_env = False, sandbox_env
        if code:
            await self.quietly(code)

    async def _interrupt(self, abandoned: asyncio.Event) -> None:
        await abandoned.wait()
        # A kernel that has not yet begun the cell ignores the signal.
        while True:
            await self._manager.interrupt_kernel()
            await asyncio.sleep(1)

    async def _follow(
        self, request: str, emit: Callable[[Line], Awaitable[None]] | None = None
    ) -> None:
        while True:
            try:
                message = await self._client.get_iopub_msg(timeout=0.5)
            except queue.Empty:
                if await self._manager.is_alive():
                    continue
                raise ChildProcessError(
                    "the kernel ended, perhaps for want of memory, and its variables are lost"
                ) from None
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            if emit and (line := _line(message["msg_type"], message["content"])):
                await emit(line)
        # Replies say nothing new, and would pile up.
        with contextlib.suppress(queue.Empty):
            while await self._client.get_shell_msg(timeout=0):
                pass

    async def _attach(self) -> None:
        self._client = self._manager.client()
        self._client.start_channels(hb=False)
        await self._client.wait_for_ready(timeout=_START_TIMEOUT)
        self._is_fresh, self._sandbox_env = True, {}

    async def _kill(self) -> None:
        if self._manager.provisioner:
            await self._manager.provisioner.kill()
            await self._manager.provisioner.wait()

    async def _revive(self) -> None:
        if not self._is_closed and not await self._manager.is_alive():
            self._client.stop_channels()
            await self._manager.restart_kernel(now=True)
            await self._attach()


def _error(name: str, value: str, traceback: list[str]) -> Line:
    text = _COLOUR.sub("", "\n".join(traceback))
    return {"type": "error", "name": name, "value": value, "traceback": text}


def _line(kind: str, content: dict[str, Any]) -> Line | None:
    match kind:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "error":
            return _error(content["ename"], content["evalue"], content["traceback"])
        case "execute_result" | "display_data":
            data = content["data"]
            line = {name: data[mime] for mime, name in _FORMATS.items() if mime in data}
            for name in line.keys() & {"png", "jpeg", "pdf"}:
                line[name] = line[name].strip()
            extra = {mime: value for mime, value in data.items() if mime not in _FORMATS}
            is_main = kind == "execute_result"
            return {"type": "result", **line, "extra": extra, "is_main_result": is_main}
    return None
