"""What the journal can tell about a live node, over HTTP and through `aenv journal`."""

import http.client
import json
import shutil
from contextlib import closing

from e2b import Sandbox

LIFE = [
    "create_requested",
    "started",
    "pause_requested",
    "pause_captured",
    "paused",
    "kill_requested",
    "killed",
]


def live_a_life(**options):
    sandbox = Sandbox.create(**options)
    sandbox.pause()
    sandbox.kill()
    return sandbox.sandbox_id


def test_events_outlive_the_sandbox_and_the_index_that_holds_them(node):
    route = f"/sandboxes/{live_a_life()}/events"
    events = node.request("GET", route).json()
    assert [event["kind"] for event in events] == LIFE
    assert (events[-1]["reason"], events[0]["actor"]["key"]) == ("requested", "default")
    assert events[0]["actor"]["peer"].startswith("127.0.0.1:")

    def garble(index):
        (conf,) = index.glob("*/conf")
        conf.write_text("garbage" * 9)

    for harm in (shutil.rmtree, garble):
        node.kill()
        harm(node.home / "history")
        node.start()
        assert node.request("GET", route).json() == events
    assert node.request("GET", f"/sandboxes/{'0' * 32}/events").status == 404


def subscribe(node, last_event_id=None):
    """Yields nothing at first, once the stream is open, and then each event with its ID."""
    headers = {"X-API-Key": node.api_key}
    headers |= {"Last-Event-ID": last_event_id} if last_event_id else {}
    with closing(http.client.HTTPConnection("127.0.0.1", node.port, timeout=120)) as connection:
        connection.request("GET", "/aenv/events", headers=headers)
        stream = connection.getresponse()
        assert (stream.status, stream.headers["Content-Type"]) == (200, "text/event-stream")
        yield None
        fields = {}
        while line := stream.readline().decode():
            name, _, fields[name] = line.strip().partition(": ")
            if name == "" and "data" in fields:
                yield fields["id"], json.loads(fields.pop("data"))


def test_the_event_stream_resumes_across_a_crash_without_gap_or_repeat(node):
    with closing(subscribe(node)) as stream:
        next(stream)
        sandbox_id = live_a_life()
        seen = [next(stream) for _ in range(3)]
    node.kill()
    node.start()
    with closing(subscribe(node, seen[-1][0])) as stream:
        next(stream)
        while seen[-1][1]["kind"] != "killed":
            seen.append(next(stream))

    first = int(seen[0][0])
    assert [int(id) for id, _ in seen] == list(range(first, first + len(seen)))
    assert [e["kind"] for _, e in seen if e.get("sandbox") == sandbox_id] == LIFE
    for bad in ("soon", "999999999"):
        assert node.request("GET", "/aenv/events", headers={"Last-Event-ID": bad}).status == 400


def test_the_journal_tools_work_beside_a_live_node(node, tmp_path):
    parent = Sandbox.create(timeout=900)
    (child,) = parent.fork(timeout=900)
    child.kill()

    def journal(*args):
        return node.cli("journal", *args).stdout

    shown = journal("show", "--sandbox", child.sandbox_id, "--output", "json").splitlines()
    events = node.request("GET", f"/sandboxes/{child.sandbox_id}/events").json()
    assert [json.loads(line) for line in shown] == events
    assert child.sandbox_id in journal("state", "--at", str(events[1]["lsn"]), "--output", "json")
    assert child.sandbox_id not in journal("state", "--output", "json")
    assert child.sandbox_id in journal("tree", "--sandbox", parent.sandbox_id, "--output", "json")
    journal("report", "--out", str(tmp_path / "report.html"))
    assert child.sandbox_id in (tmp_path / "report.html").read_text()
    journal("verify")


def test_no_secret_is_in_the_journal_the_export_or_the_log(node):
    secret = "correct-horse-battery-staple"
    sandbox = Sandbox.create(envs={"PASSWORD": secret})
    sandbox.pause()
    assert sandbox.connect().commands.run("echo -n $PASSWORD").stdout == secret
    token = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]

    exports = [node.cli("journal", "export", "--output", f).stdout for f in ("json", "csv")]
    exports.append(node.cli("journal", "state", "--output", "json").stdout)
    assert all(sandbox.sandbox_id in export for export in exports)
    stored = [file.read_text("latin-1") for file in node.home.glob("journal/*") if file.is_file()]
    for text in (*exports, *stored, node.log()):
        assert not any(value in text for value in (secret, token, node.api_key))
