"""A bucket in memory, with the strictest rules of S3's look-alikes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

#: Only the bucket itself, as a node's HTTP proxy, knows this name.
_ENDPOINT = "bucket.test"
_NAME = "aenv"
_PAGE = 1000

_Reply = tuple[int, bytes]


def _error(status: int, code: str) -> _Reply:
    return status, f"<Error><Code>{code}</Code></Error>".encode()


class StrictBucket(ThreadingHTTPServer):
    """It checks no signature, and keeps these rules:

    - R2's and GCS's: a key is written or deleted once a second at most.
    - Aliyun OSS's: the bucket is in the host name, and no write is conditional.
    - There is no bulk delete, whose path is taken for that of a missing object.
    """

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects: dict[str, bytes] = {}
        #: Each request's method, or `LIST`, its key or prefix, and the answer's status.
        self.log: list[tuple[str, str, int]] = []
        self._changed: dict[str, float] = {}
        self._parts: dict[str, dict[int, bytes]] = {}
        self._lock = threading.Lock()
        self._stalled_prefix: str | None = None
        self._asked, self._open = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def node_config(self) -> str:
        return (
            '[snapshot]\nrepository_backend = "oss"\n[backend.oss]\n'
            f'endpoint = "http://{_ENDPOINT}"\nbucket = "{_NAME}"\naddressing_style = "virtual"\n'
            'access_key_id = "test"\naccess_key_secret = "test"\n'
        )

    def node_env(self) -> dict[str, str]:
        return {"HTTP_PROXY": f"http://127.0.0.1:{self.server_port}"}

    def names(self, prefix: str = "") -> list[str]:
        with self._lock:
            return sorted(key for key in self.objects if key.startswith(prefix))

    @contextmanager
    def stalled(self, prefix: str) -> Iterator[threading.Event]:
        """Meanwhile a listing of `prefix` takes for ever. The event is set once one waits."""
        self._open.clear()
        self._asked.clear()
        self._stalled_prefix = prefix
        try:
            yield self._asked
        finally:
            self._open.set()

    def answer(self, method: str, url: str, is_conditional: bool, body: bytes) -> _Reply:
        parts = urlsplit(url)
        key, query = unquote(parts.path[1:]), dict(parse_qsl(parts.query, keep_blank_values=True))
        if "list-type" in query:
            method, key = "LIST", query["prefix"]
            if key == self._stalled_prefix:
                self._asked.set()
                self._open.wait()
        if parts.hostname != f"{_NAME}.{_ENDPOINT}":
            reply = _error(403, "SecondLevelDomainForbidden")
        elif is_conditional:
            reply = _error(400, "NotImplemented")
        elif method == "LIST":
            reply = self._list(key, query)
        else:
            with self._lock:
                reply = self._about_object(method, key, query, body)
        self.log.append((method, key, reply[0]))
        return reply

    def _list(self, prefix: str, query: dict[str, str]) -> _Reply:
        keys = [key for key in self.names(prefix) if key > query.get("continuation-token", "")]
        if "delimiter" in query:
            children = {key[len(prefix) :].partition("/")[0] for key in keys}
            rows = [
                f"<CommonPrefixes><Prefix>{prefix}{it}/</Prefix></CommonPrefixes>"
                for it in children
            ]
        else:
            rows = [
                f"<Contents><Key>{escape(key)}</Key><Size>{len(self.objects.get(key, b''))}</Size>"
                "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                for key in keys[:_PAGE]
            ]
            if len(keys) > _PAGE:
                rows.append(f"<NextContinuationToken>{keys[_PAGE - 1]}</NextContinuationToken>")
        return 200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()

    def _about_object(self, method: str, key: str, query: dict[str, str], body: bytes) -> _Reply:
        if "uploads" in query:
            self._parts[upload := str(time.monotonic_ns())] = {}
            return 200, f"<Result><UploadId>{upload}</UploadId></Result>".encode()
        if "partNumber" in query:
            self._parts[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b""
        if "uploadId" in query and method == "DELETE":
            self._parts.pop(query["uploadId"], None)
            return 204, b""
        if method != "PUT" and "uploadId" not in query and key not in self.objects:
            return _error(404, "NoSuchKey")
        if method in ("GET", "HEAD"):
            return 200, self.objects[key]
        if time.monotonic() < self._changed.get(key, 0) + 1:
            return _error(429, "SlowDown")
        self._changed[key] = time.monotonic()
        if method == "DELETE":
            del self.objects[key]
            return 204, b""
        if "uploadId" in query:
            body = b"".join(part for _, part in sorted(self._parts.pop(query["uploadId"]).items()))
        self.objects[key] = body
        return 200, b"<Result><ETag>1</ETag></Result>" if "uploadId" in query else b""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: StrictBucket

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def serve(self) -> None:
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_conditional = "If-None-Match" in self.headers
        status, body = self.server.answer(self.command, self.path, is_conditional, sent)
        headers = {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if status == 200 and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            status, body = 206, body[first : last + 1]
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve
