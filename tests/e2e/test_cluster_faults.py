"""A gateway, a node, etcd and the network fail in turn, while clients create and use sandboxes."""

import http.client
import itertools
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.site import site as start_site

pytestmark = pytest.mark.full

MISSING = "X-Aenv-Missing-Nodes"
LIFETIME = 3600


class Load:
    """Clients that go round both gateways, as behind a balancer, and note what they are told."""

    def __init__(self, site, residents):
        self.site, self.residents = site, residents
        #: Every create's key, and the sandbox that it was acknowledged with, if it was.
        self.creates = {}
        #: How often each node's resident has answered, and how it has failed.
        self.reads, self.failures = Counter(), {node: [] for node in residents}
        self._turns = itertools.cycle(site.gateways)
        self._over = threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(1 + len(self.residents)) as pool:
            clients = [pool.submit(self._read, node) for node in self.residents]
            clients.append(pool.submit(self._churn))
            try:
                yield
            finally:
                self._over.set()
        for client in clients:
            client.result()

    def goes_on(self, nodes, creates=2):
        """Waits for more acknowledged creates, and for more answers from these nodes' residents."""
        acknowledged, reads = len(self.acknowledged()), self.reads.copy()
        wait_until(lambda: len(self.acknowledged()) >= acknowledged + creates, "creates go on", 300)
        wait_until(lambda: all(self.reads[it] > reads[it] + 10 for it in nodes), "reads go on")

    def acknowledged(self):
        return [sandbox for sandbox in list(self.creates.values()) if sandbox]

    def create(self, key):
        body = {"templateID": "base", "timeout": LIFETIME, "metadata": {"key": key}}
        reply = self._request("POST", "/v2/sandboxes", body, {"Idempotency-Key": key})
        if reply.status == 201:
            self.creates[key] = reply.json()["sandboxID"]
            # So that it takes no room. This too may meet the fault.
            self._request("POST", f"/sandboxes/{self.creates[key]}/pause", {}, {})
        return reply

    def _request(self, method, path, body, headers):
        """Only a gateway that the test has killed may drop a connection."""
        gateway = next(self._turns)
        while True:
            process = gateway.process
            try:
                return gateway.request(method, path, body, headers=headers)
            except (OSError, http.client.HTTPException):
                if process is not None and process.poll() is None and gateway.healthy():
                    raise
            (gateway,) = set(self.site.gateways) - {gateway}

    def _churn(self):
        while not self._over.wait(0.5):
            key = uuid.uuid4().hex
            self.creates[key] = None
            self.create(key)

    def _read(self, node):
        sandbox = self.residents[node]
        headers = {
            "E2b-Sandbox-Id": sandbox["sandboxID"],
            "E2b-Sandbox-Port": "49983",
            "X-Access-Token": sandbox["envdAccessToken"],
        }
        while not self._over.wait(0.2):
            reply = self._request("GET", "/files?path=/dev/shm/node", None, headers)
            if reply.body == node.encode():
                self.reads[node] += 1
            else:
                self.failures[node].append(reply)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with start_site(tmp_path_factory.mktemp("site"), 8) as site:
        yield site


@pytest.fixture(scope="module")
def residents(site):
    """A running sandbox on each node, with that node's ID in its memory."""
    gateway, residents = site.gateways[0], {}
    gateway.use()
    for node in site.cluster.nodes:
        sandbox = Sandbox.create(timeout=LIFETIME, api_headers={"X-Aenv-Node": node.id})
        sandbox.files.write("/dev/shm/node", node.id)
        residents[node.id] = gateway.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()
    return residents


@contextmanager
def under_load(site, residents, victim=None):
    """Afterwards, nothing is lost or doubled, and only `victim`'s resident has ever failed."""
    site.wait_ready()
    load = Load(site, residents)
    try:
        with load.running():
            load.goes_on(residents, creates=1)
            yield load
            site.wait_ready()
            load.goes_on(residents, creates=1)
    finally:
        print(site.log())
    for node, failures in load.failures.items():
        codes = {(reply.status, reply.json().get("error_code")) for reply in failures}
        assert codes <= ({(503, "node_unreachable")} if node == victim else set()), failures[:3]

    # A client repeats what was not acknowledged. What was is repeated too, and must not change.
    for key, sandbox in list(load.creates.items()):
        reply = load.create(key)
        assert reply.status == 201 and sandbox in (None, reply.json()["sandboxID"]), reply
    expected = sorted([*load.creates.values(), *(it["sandboxID"] for it in residents.values())])
    on_nodes = [row for node in site.cluster.nodes for row in node.sandboxes()]
    for rows in (on_nodes, *(gateway.sandboxes() for gateway in site.gateways)):
        assert sorted(row["sandboxID"] for row in rows) == expected
    for node, resident in residents.items():
        assert site.holders(resident["sandboxID"]) == [node]
    for sandbox in load.creates.values():
        assert Sandbox.connect(sandbox).is_running()
        assert Sandbox.kill(sandbox)


def assert_left_out(gateway, node, residents):
    sandbox = residents[node]["sandboxID"]
    for method in ("GET", "DELETE"):
        reply = gateway.request(method, f"/sandboxes/{sandbox}")
        assert (reply.status, reply.json()["error_code"]) == (503, "node_unreachable"), reply
        assert node in reply.json()["message"]
    for route in ("/v2/sandboxes", "/snapshots", "/templates", "/nodes"):
        reply = gateway.request("GET", route)
        assert (reply.status, reply.headers[MISSING]) == (200, node), route
    listed = {row["sandboxID"] for row in gateway.sandboxes()}
    assert {it for it in residents if residents[it]["sandboxID"] not in listed} == {node}


def test_a_killed_gateway_costs_nothing(site, residents):
    with under_load(site, residents) as load:
        site.gateways[1].kill()
        load.goes_on(residents)
        site.gateways[1].start()


def test_a_vanished_nodes_sandboxes_are_unreachable_until_it_returns(site, residents):
    node = site.cluster.nodes[0]
    with under_load(site, residents, node.id) as load:
        node.vanish()
        try:
            load.goes_on(set(residents) - {node.id})
            assert_left_out(site.gateways[0], node.id, residents)
        finally:
            node.start()
    assert load.failures[node.id]


def test_sandboxes_stay_reachable_and_listed_while_etcd_is_away(site, residents):
    with under_load(site, residents) as load:
        site.etcd.kill()
        try:
            attempts = len(load.creates)
            wait_until(lambda: len(load.creates) > attempts + 3, "more creates have been tried")
            load.goes_on(residents, creates=0)
            for gateway in site.gateways:
                assert gateway.healthy()
                assert MISSING not in gateway.request("GET", "/v2/sandboxes").headers
        finally:
            site.etcd.start()


def test_a_partitioned_nodes_sandboxes_are_unreachable_and_start_nowhere_else(site, residents):
    gateway, node = site.gateways[0], site.cluster.nodes[1]
    sandbox = residents[node.id]["sandboxID"]
    with under_load(site, residents, node.id) as load, site.cluster.partitioned(node):
        gateway.wait_for("unreachable", node.id)
        load.goes_on(set(residents) - {node.id})
        assert_left_out(gateway, node.id, residents)
        for route in (f"/sandboxes/{sandbox}/connect", f"/aenv/sandboxes/{sandbox}/move"):
            assert gateway.request("POST", route, {}).json()["error_code"] == "node_unreachable"
        with node.inside():
            assert node.state(sandbox) == "running"
    assert load.failures[node.id]
