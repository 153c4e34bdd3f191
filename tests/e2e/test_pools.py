"""A create takes a guest that was restored ahead, and cannot tell."""

import os
import signal

import pytest
from e2b import Sandbox

from harness import Node, procfs, wait_until
from harness.internet import ONE, RESOLVER, Internet
from harness.pools import demand, standbys
from harness.witness import TEMPLATE, Witness, make_template

CONFIG = f"[pool]\nidle_secs = 900\n[network.egress]\nresolvers = ['{RESOLVER}']\n"


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    with Internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture(scope="module")
def pooled_node(internet, tmp_path_factory):
    with Node(tmp_path_factory.mktemp("pools"), config=CONFIG, counts_pools=True) as node:
        yield node


@pytest.fixture
def node(pooled_node):
    pooled_node.use()
    yield pooled_node
    pooled_node.delete_everything()
    # A clean stop removes the spares itself, and leaves none for its successor to find.
    assert pooled_node.stop() == 0
    assert (pooled_node.processes(), pooled_node.vms()) == (set(), {})
    pooled_node.config = CONFIG
    pooled_node.start()
    pooled_node.assert_no_leaks()


def reaches_the_internet(sandbox):
    probe = f"(echo >/dev/tcp/{ONE}/80) 2>/dev/null && echo yes || echo no"
    return sandbox.commands.run(probe).stdout == "yes\n"


def test_a_standby_becomes_one_sandbox_with_its_own_identity_and_policy(node):
    ready = demand(node)
    first = Sandbox.create(envs={"WHO": "first"})
    second = Sandbox.create(allow_internet_access=False)
    assert {first.sandbox_id, second.sandbox_id} == ready

    detail = node.request("GET", f"/sandboxes/{first.sandbox_id}").json()
    route = {"E2b-Sandbox-Id": first.sandbox_id, "E2b-Sandbox-Port": "49983"}
    token = {"X-Access-Token": detail["envdAccessToken"]}
    assert b"/bin/true" not in node.request("GET", "/aenv/commands", headers=route | token).body
    assert node.request("GET", "/aenv/commands", headers=route).status == 401

    ask = "echo $E2B_SANDBOX_ID ${WHO:-nobody} $(cat /proc/sys/kernel/random/uuid)"
    one, two = (sandbox.commands.run(ask).stdout.split() for sandbox in (first, second))
    assert (one[:2], two[:2]) == ([first.sandbox_id, "first"], [second.sandbox_id, "nobody"])
    assert one[2] != two[2]
    assert (reaches_the_internet(first), reaches_the_internet(second)) == (True, False)

    # A resume takes a slot, whose rules are the usual ones until its own are loaded.
    second.pause()
    assert not reaches_the_internet(second.connect())


@pytest.mark.full
def test_a_dead_standby_is_never_handed_out(node):
    ready = demand(node)
    for standby in ready:
        os.kill(node.vm_pid(standby), signal.SIGKILL)
    assert Sandbox.create().commands.run("echo alive").stdout == "alive\n"
    wait_until(lambda: len(standbys(node) - ready) >= 2, "the pool is refilled")


@pytest.mark.full
def test_a_crash_keeps_the_sandbox_from_a_standby_and_removes_the_rest(node):
    make_template(node)
    ready = demand(node, TEMPLATE)
    witness = Witness.create(node)
    assert witness.sandbox_id in ready
    witness.write()
    (other,) = (node.vm_pid(standby) for standby in ready - {witness.sandbox_id})

    node.kill()
    node.start()
    assert not procfs.alive(other)
    assert list(node.vms().values()) == [witness.sandbox_id]
    witness.write()
    sandbox = Sandbox.connect(witness.sandbox_id)
    sandbox.pause()
    sandbox.connect()
    witness.check()


@pytest.mark.full
def test_a_takeover_leaves_no_spare_behind(node):
    pids = [node.vm_pid(standby) for standby in demand(node)]
    old, node.process = node.process, node.spawn("--takeover")
    assert old.wait(timeout=120) == 0
    node.wait_healthy()
    assert not any(map(procfs.alive, pids))


@pytest.mark.full
def test_deleting_a_snapshot_removes_its_standbys_and_frees_its_layers(node):
    source = Sandbox.create()
    snapshot = source.create_snapshot().snapshot_id
    source.kill()
    demand(node, snapshot)
    node.delete_everything()
    wait_until(lambda: not node.vms() and node.layers() == node.base_layers, "they are gone")


@pytest.mark.full
def test_spares_go_when_nobody_asks_for_them(node):
    node.config = CONFIG.replace("900", "8")
    node.restart()
    demand(node, count=1)
    node.assert_no_leaks()


@pytest.mark.full
def test_a_full_node_keeps_its_standby_for_the_create_that_fits(node):
    node.config = CONFIG + "[orchestrator]\nmax_sandboxes = 1\nstart_wait_secs = 0\n"
    node.restart()
    (ready,) = demand(node, count=1)
    assert Sandbox.create().sandbox_id == ready
    assert node.request("POST", "/v2/sandboxes", {"templateID": "base"}).status == 429
    assert list(node.vms().values()) == [ready]
