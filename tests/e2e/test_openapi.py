"""The node does what its OpenAPI document says, whatever it is sent."""

import json
import os
import re
from collections import Counter
from urllib.parse import parse_qsl, quote, urlsplit

import hypothesis
import hypothesis.configuration
import jsonschema_rs
import pytest
import schemathesis
from hypothesis import strategies
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from harness import Node
from harness.registry import build_layout

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
ENDLESS = "GET /aenv/events"
#: A success of one of these starts, saves or ends a VM, so there are only so many.
COSTLY = re.compile(
    r"POST (/v2)?/sandboxes(-cold)?$|DELETE /(sandboxes|templates)/\{"
    r"|POST .*/(connect|resume|pause|fork|snapshots|rewind|push|\{buildID\})$"
)
#: A success of these takes seconds, and is left to the full run.
SLOW = ("POST /sandboxes-cold", "POST /aenv/templates/{templateID}/push")
LIFETIME = {"timeout": 3600}
IMAGE = "busybox:1"


@pytest.fixture(scope="module")
def node(tmp_path_factory, registry, busybox):
    """Whatever name is generated, it reaches no registry but the test's."""
    directory = tmp_path_factory.mktemp("openapi")
    hypothesis.configuration.set_hypothesis_home_dir(directory / "hypothesis")
    registry.push(build_layout(directory / "layout", [busybox]), IMAGE)
    config = f"""
        machine = {{ vcpu_count = 1, mem_size_mib = 256 }}
        build.max_concurrent = 1
        [image.resolver]
        allowed_registries = ["{registry.host}"]
        search_registries = ["{registry.host}"]
    """
    with Node(directory, config=config) as node:
        yield node


@pytest.fixture(scope="module")
def document(node):
    reply = node.request("GET", "/openapi.json", headers={"X-API-Key": None})
    assert reply.status == 200
    return reply.json()


def for_fuzzing(schema):
    """Allows no field that is not described, though for clients replies may grow.

    The limits of many KiB are left to their own test, since generating for them takes seconds.
    """
    if isinstance(schema, list):
        return [for_fuzzing(it) for it in schema]
    if not isinstance(schema, dict):
        return schema
    only = {"additionalProperties": False} if "properties" in schema else {}
    return only | {
        key: for_fuzzing(value)
        for key, value in schema.items()
        if key not in ("maxLength", "maxProperties") or value <= 2048
    }


class World:
    """One of each thing that a request can name, made again when it is next needed."""

    def __init__(self, node):
        self.node = node
        self.ids = {}

    def ask(self, method, path, body=None):
        reply = self.node.request(method, path, body)
        assert reply.status < 300, (method, path, reply)
        return reply.json() if reply.body else None

    def sandbox(self, state="running"):
        found = self.node.state(self.ids[state]) if state in self.ids else None
        if found is None:
            created = self.ask("POST", "/v2/sandboxes", {"templateID": "base", **LIFETIME})
            self.ids[state] = created["sandboxID"]
        path = f"/sandboxes/{self.ids[state]}"
        if state == "running":
            # This also undoes a short timeout, before it can pause the sandbox under a request.
            self.ask("POST", f"{path}/connect", LIFETIME)
        elif found != "paused":
            self.ask("POST", f"{path}/connect", LIFETIME)
            self.ask("POST", f"{path}/pause")
        return self.ids[state]

    def template(self):
        """A named snapshot of the running sandbox."""
        source = self.sandbox()
        if not self.ask("GET", f"/snapshots?sandboxID={source}&name=kept:default"):
            self.ask("POST", f"/sandboxes/{source}/snapshots", {"name": "kept"})
        return "kept"

    def build(self):
        """Of the template `built`, and waiting to be started."""
        waiting = self.node.request("GET", "/templates/built/builds?statuses=waiting")
        if waiting.status == 200 and waiting.json():
            return waiting.json()[0]["buildID"]
        return self.ask("POST", "/v3/templates", {"name": "built"})["buildID"]

    def aim(self, case, state):
        """Puts real things in place of those that the case names."""
        path, body = case.path_parameters, case.body if isinstance(case.body, dict) else {}
        real = {
            "sandboxID": lambda: self.sandbox(state),
            "nodeID": lambda: self.ask("GET", "/nodes")[0]["id"],
            "image": lambda: "pushed:1" if case.path.endswith("push") else IMAGE,
            "buildID": self.build,
            **dict.fromkeys(("templateID", "snapshotID", "target", "fromTemplate"), self.template),
        }
        if case.path == "/templates/tags":
            real["name"] = self.template
        if case.path == "/v3/templates":
            body.setdefault("name", "asked")
        if case.path.endswith("{buildID}") and "fromImage" not in body:
            body["fromTemplate"] = ""
        for fields in (path, body):
            for name in real.keys() & fields.keys():
                if isinstance(fields[name], str):
                    fields[name] = real[name]()
        if "buildID" in path:
            path["templateID"] = "built"
        if "sandbox_ids" in case.query:
            case.query["sandbox_ids"] = self.sandbox(state)
        if "signature" in case.query:
            path["hash"] = "files"
            url = self.ask("GET", "/templates/base/files/files")["url"]
            case.query.update(parse_qsl(urlsplit(url).query))

    def tidy(self):
        """Ends the VMs that a request has started."""
        for sandbox in self.node.sandboxes():
            if sandbox["sandboxID"] not in self.ids.values():
                self.node.request("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
        self.node.request("DELETE", "/templates/built")


def keep_small(body, schemas):
    """A size that the node would accept becomes a small one. Those that it must refuse stay."""
    for name, small, most in [
        ("count", 2, 100),
        ("cpuCount", 1, schemas["CpuCount"]["maximum"]),
        ("memoryMB", 256, schemas["MemoryMB"]["maximum"]),
    ]:
        if isinstance(body, dict) and type(body.get(name)) is int and small < body[name] <= most:
            body[name] = small


def check(case, reply, document):
    case.validate_response(reply, checks=CHECKS)
    if reply.headers.get("content-type") == ["application/x-ndjson"]:
        schema = {"$ref": "#/components/schemas/ProgressLine", "components": document["components"]}
        for line in map(json.loads, reply.content.splitlines()):
            jsonschema_rs.validate(schema, line)
            assert line.get("error", {"code": 200})["code"] < 500, (case, line)


@pytest.mark.parametrize(
    ("examples", "costly"), [(3, 1), pytest.param(60, 6, marks=pytest.mark.full)]
)
def test_generated_requests_get_no_5xx_and_only_documented_replies(
    node, document, examples, costly
):
    document = for_fuzzing(document)
    schema, world, successes = schemathesis.openapi.from_dict(document), World(node), Counter()

    spared = SLOW if costly == 1 else ()

    def send(case, state):
        label = case.operation.label
        if (
            state
            and label not in spared
            and not (COSTLY.match(label) and successes[label] >= costly)
        ):
            world.aim(case, state)
        keep_small(case.body, document["components"]["schemas"])
        reply = case.call(base_url=node.url, headers={"X-API-Key": node.api_key}, timeout=300)
        check(case, reply, document)
        if reply.status_code < 300:
            successes[label] += 1
            if COSTLY.match(label):
                world.tidy()

    operations = [it.ok() for it in schema.get_all_operations() if it.ok().label != ENDLESS]
    # What was made for one operation is deleted only after the others have used it.
    for operation in sorted(operations, key=lambda it: it.method.upper() == "DELETE"):
        # The first example is the simplest one, and so gets the state in which it can succeed.
        states = ["running", "paused", None]
        if operation.path.endswith("resume"):
            states = ["paused", "running", None]
        has_input = operation.body or any(operation.iter_parameters())
        for mode in GenerationMode if has_input else [GenerationMode.POSITIVE]:
            run = hypothesis.given(
                operation.as_strategy(generation_mode=mode), strategies.sampled_from(states)
            )(lambda case, state: send(case, state))
            run = hypothesis.seed(int(os.environ.get("AENV_OPENAPI_SEED", "1")))(run)
            hypothesis.settings(
                max_examples=examples,
                phases=[hypothesis.Phase.generate],
                suppress_health_check=list(hypothesis.HealthCheck),
                deadline=None,
                database=None,
            )(run)()
    assert {it.label for it in operations} - set(successes) <= set(spared)
    node.delete_everything()


def plain(schema, document):
    """The schema itself, in place of a link to it or a choice between it and null."""
    while "$ref" in schema or "anyOf" in schema:
        if "anyOf" in schema:
            schema = schema["anyOf"][0]
        else:
            kind, name = schema["$ref"].split("/")[-2:]
            schema = document["components"][kind][name]
    return schema


#: By a field's name, an acceptable value of it, or of one of its items.
GOOD = {
    **dict.fromkeys(("allowOut", "denyOut", "dnsServers"), "192.0.2.1"),
    **dict.fromkeys(("templateID", "snapshotID", "target", "name"), "kept"),
    "attachedDrives": {"driveID": "a", "source": {"image": IMAGE}},
    "fromImageRegistry": {"type": "registry", "username": "a", "password": "a"},
    "steps": {"type": "EXEC", "args": ["a"]},
    "stages": {"fromImage": IMAGE},
    "mounts": {"type": "cache", "target": "/a"},
    "access": {"uid": 0, "gid": 0, "mode": 0o755},
    "httpsPorts": 443,
    "image": IMAGE,
    "tags": ["a"],
    "timeout": 60,
    "pausedRetentionSeconds": None,
    "enabled": True,
    "sandbox_ids": "0" * 32,
}


def past_limits(schema, name, document):
    """Yields the name of each limit in a schema, with a value that is just past that one alone."""
    schema = plain(schema, document)
    good = "a" if name == "tags" else GOOD.get(name, "a")
    for keyword, value in {
        "minimum": lambda limit: limit - 1,
        "maximum": lambda limit: limit + schema.get("multipleOf", 1),
        "maxLength": lambda limit: ("/" if name == "mountPath" else "a") + "a" * limit,
        "maxItems": lambda limit: [good] * (limit + 1),
        "maxProperties": lambda limit: {f"k{index}": "" for index in range(limit + 1)},
    }.items():
        if keyword in schema:
            yield f"{name} {keyword}", value(schema[keyword])
    if "items" in schema:
        yield from ((limit, [it]) for limit, it in past_limits(schema["items"], name, document))
    if "propertyNames" in schema:
        for limit, text in past_limits(schema["propertyNames"], name, document):
            yield limit, {text: ""}
        for limit, text in past_limits(schema["additionalProperties"], name, document):
            yield limit, {"k": text}
    for field, inner in schema.get("properties", {}).items():
        others = (
            good if isinstance(good, dict) else {i: GOOD[i] for i in schema.get("required", [])}
        )
        for limit, it in past_limits(inner, field, document):
            yield limit, {**others, field: it}


def test_every_limit_in_the_document_is_enforced(node, document):
    world = World(node)
    ids = {"sandboxID": world.sandbox(), "templateID": world.template(), "hash": "a"}
    built = {"templateID": "built", "buildID": world.build()}
    usual = {"/v3/templates": {"alias": "asked"}}
    usual["/v2/templates/{templateID}/builds/{buildID}"] = {"fromImage": IMAGE}
    accepted, tried = [], 0
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            url = path.format(
                **ids | (built if "buildID" in path else {}), nodeID="", snapshotID=""
            )
            requests = []
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            for limit, body in past_limits(content["schema"], "", document) if content else []:
                requests.append((limit, url, usual.get(path, {}) | body, {}))
            for parameter in (plain(it, document) for it in operation["parameters"]):
                name = parameter["name"]
                for limit, value in past_limits(parameter["schema"], name, document):
                    text = ",".join(value) if isinstance(value, list) else str(value)
                    if parameter["in"] == "query":
                        requests.append((limit, f"{url}?{name}={quote(text)}", None, {}))
                    elif parameter["in"] == "header":
                        fields = plain(content["schema"], document) if content else {}
                        body = {it: GOOD[it] for it in fields.get("required", [])}
                        requests.append((limit, url, usual.get(path, body), {name: text}))
            for limit, target, body, headers in requests:
                reply = node.request(method.upper(), target, body, headers=headers)
                tried += 1
                # What has too long a name is not found, and matches no filter.
                is_a_lookup = limit.split()[0] in (*GOOD, "sandboxID") and "maxLength" in limit
                found_nothing = reply.status == 404 or reply.body in (b"[]", b'{"sandboxes":{}}')
                if reply.status not in (400, 401) and not (is_a_lookup and found_nothing):
                    accepted.append((method, path, limit, reply.status))
    assert accepted == []
    assert tried > 150
    node.delete_everything()


def test_head_and_body_are_taken_up_to_their_limits_and_refused_beyond(node):
    def status(path="/v2/sandboxes", **headers):
        try:
            return node.request("GET", path, headers=headers).status
        except ConnectionError:
            # The node answers and hangs up while the rest is still being sent.
            return 431

    def error(body):
        return node.request("POST", "/v2/sandboxes", body).json()

    assert [status(**{f"h{i}": "a" for i in range(count)}) for count in (97, 98)] == [200, 431]
    assert [status(Cookie="a" * (size << 10)) for size in (127, 300)] == [200, 431]
    assert [status(f"/v2/sandboxes?metadata=k={'a' * n}") for n in (65000, 65536)] == [200, 414]
    named = b'{"templateID": "nonesuch", "a": %b}'
    nested = [named % (b"[" * depth + b"]" * depth) for depth in (126, 127)]
    assert [error(body)["code"] for body in nested] == [404, 400]
    padded = [(named % b"null").ljust(size) for size in (1 << 20, (1 << 20) + 1)]
    assert [error(body)["code"] for body in padded] == [404, 413]


def test_guest_larger_than_the_host_is_refused_before_anything_is_pulled(node, document):
    most = document["components"]["schemas"]["MemoryMB"]["maximum"]
    assert most == min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") >> 20, 1 << 20)
    for path, body in [("/sandboxes-cold", {"image": "none"}), ("/v3/templates", {"name": "big"})]:
        reply = node.request("POST", path, {**body, "memoryMB": most + 1})
        assert reply.status == 400
        assert f"memoryMB must be from 128 to {most}" in reply.json()["message"]
