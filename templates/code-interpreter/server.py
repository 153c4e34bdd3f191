"""The HTTP server that `e2b-code-interpreter` talks to. Tornado comes with Jupyter's kernel."""

import argparse
import asyncio
import contextlib
import json
import os
from typing import Any, NoReturn

from kernel import Kernel, Line, kernel_for
from tornado.httpclient import AsyncHTTPClient
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

MOST_CONTEXTS = 64
LARGEST_BODY = 64 << 20
# Loading these takes seconds, which the template's snapshot then saves every sandbox.
WARM_UP = "import contextlib\nwith contextlib.suppress(ImportError):\n import matplotlib.pyplot"


def refuse(status: int, message: str) -> NoReturn:
    raise HTTPError(status, "%s", message)


class Contexts:
    """The kernels. Each language has a default one, which is started when first needed."""

    def __init__(self) -> None:
        self.by_id: dict[str, Kernel] = {}
        self._defaults: dict[str, str] = {}
        self._starting = asyncio.Lock()

    def get(self, context_id: str) -> Kernel:
        return self.by_id.get(context_id) or refuse(404, f"context {context_id} was not found")

    async def create(self, language: str, cwd: str) -> Kernel:
        name = kernel_for(language) or refuse(400, f"no kernel for {language} is installed")
        if not os.path.isdir(cwd):
            refuse(400, f"{cwd} is not a directory")
        if len(self.by_id) >= MOST_CONTEXTS:
            refuse(400, f"there are {MOST_CONTEXTS} contexts already: remove one")
        kernel = Kernel(name, language, cwd)
        await kernel.start()
        self.by_id[kernel.id] = kernel
        return kernel

    async def default(self, language: str) -> Kernel:
        async with self._starting:
            if self._defaults.get(language) not in self.by_id:
                self._defaults[language] = (await self.create(language, os.getcwd())).id
            return self.by_id[self._defaults[language]]


class Handler(RequestHandler):
    @property
    def contexts(self) -> Contexts:
        contexts: Contexts = self.settings["contexts"]
        return contexts

    def fields(self, **kinds: type) -> dict[str, Any]:
        """The body's fields that are not null, each of which must be of its kind."""
        try:
            body = json.loads(self.request.body or b"{}")
            fields = {name: value for name, value in body.items() if value is not None}
        except (ValueError, AttributeError, RecursionError):
            refuse(400, "the body is not a JSON object")
        for name, value in fields.items():
            if name not in kinds or not isinstance(value, kinds[name]):
                refuse(400, f"the field {name} is unknown, or of the wrong type")
        return fields

    def answer(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details.get("exc_info", (None, None, None))
        self.answer({"code": status_code, "message": str(error)})


def describe(kernel: Kernel) -> dict[str, str]:
    return {"id": kernel.id, "language": kernel.language, "cwd": kernel.cwd}


class Health(Handler):
    def get(self) -> None:
        self.answer("OK")


class AllContexts(Handler):
    def get(self) -> None:
        self.answer([describe(kernel) for kernel in self.contexts.by_id.values()])

    async def post(self) -> None:
        fields = self.fields(language=str, cwd=str)
        language, cwd = fields.get("language", "python").lower(), fields.get("cwd", os.getcwd())
        self.answer(describe(await self.contexts.create(language, cwd)))


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        await self.contexts.by_id.pop(self.contexts.get(context_id).id).close()


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await self.contexts.get(context_id).restart()


class Execute(Handler):
    def initialize(self) -> None:
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()

    async def post(self) -> None:
        sandbox_env = await self.sandbox_env()
        fields = self.fields(code=str, context_id=str, language=str, env_vars=dict)
        if "code" not in fields or {"context_id", "language"} <= fields.keys():
            refuse(400, "a request has code, and at most one of context_id and language")
        if "context_id" in fields:
            kernel = self.contexts.get(fields["context_id"])
        else:
            kernel = await self.contexts.default(fields.get("language", "python").lower())
        cell_env = fields.get("env_vars", {})
        for name, value in cell_env.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                refuse(400, f"{name!r} has a name or a value that no variable can have")
        if cell_env and kernel.language != "python":
            refuse(400, "only a Python context takes env_vars")
        self.set_header("Content-Type", "application/x-ndjson")
        await kernel.execute(
            fields["code"],
            sandbox_env=sandbox_env,
            cell_env=cell_env,
            emit=self.emit,
            abandoned=self.abandoned,
        )

    async def emit(self, line: Line) -> None:
        if not self.abandoned.is_set():
            self.write(json.dumps(line) + "\n")
            with contextlib.suppress(StreamClosedError):
                await self.flush()

    async def sandbox_env(self) -> dict[str, str]:
        """The sandbox's variables. envd judges the token, which differs in each fork."""
        if not (envd := self.settings["envd"]):
            return {}
        token = {"X-Access-Token": self.request.headers.get("X-Access-Token", "")}
        reply = await AsyncHTTPClient().fetch(f"{envd}/envs", headers=token, raise_error=False)
        if reply.code == 401:
            refuse(401, "running code needs the sandbox's X-Access-Token")
        reply.rethrow()
        env: dict[str, str] = json.loads(reply.body)
        return env


async def serve() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="0.0.0.0")
    parser.add_argument("--port", type=int, default=49999)
    parser.add_argument("--envd", default="http://127.0.0.1:49983", help="empty, outside a sandbox")
    options = parser.parse_args()

    contexts = Contexts()
    await (await contexts.default("python")).quietly(WARM_UP)
    application = Application(
        [
            ("/health", Health),
            ("/execute", Execute),
            ("/contexts", AllContexts),
            ("/contexts/([^/]+)", OneContext),
            ("/contexts/([^/]+)/restart", Restart),
        ],
        contexts=contexts,
        envd=options.envd,
    )
    application.listen(options.port, options.address, max_body_size=LARGEST_BODY)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve())
