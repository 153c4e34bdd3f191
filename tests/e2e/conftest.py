"""Nodes for the end-to-end tests."""

import os
from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox

from harness import Node
from harness.registry import Registry, busybox_layer
from harness.released import released_binary

#: These look at VMMs, count them or their events, or need guests to run while no node does.
AWAKE = {
    *("cluster", "cluster_faults", "cluster_sdk", "confinement", "egress", "errors", "front"),
    *("full_disk", "history", "incidents", "lazy", "membership", "memory", "mobility", "pause"),
    *("newer_qemu", "pools", "preboot", "recovery", "recovery_faults", "short_memory", "upgrade"),
}
SLEEP = "AENV_IDLE_SLEEP_SECS"


@pytest.fixture(scope="module", autouse=True)
def idle_sleep(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem.removeprefix("test_") in AWAKE:
            patch.setenv(SLEEP, "0")
        yield os.environ.get(SLEEP, "")


@pytest.fixture(scope="session")
def suites_node(tmp_path_factory):
    """A fresh home costs a cold boot, so tests that leave the node running share one."""
    with Node(tmp_path_factory.mktemp("shared"), env={SLEEP: os.environ.get(SLEEP, "")}) as node:
        yield node


@pytest.fixture(scope="module")
def shared_node(suites_node, idle_sleep):
    if suites_node.env[SLEEP] != idle_sleep:
        suites_node.env[SLEEP] = idle_sleep
        suites_node.restart()
    return suites_node


@pytest.fixture
def sandbox(node):
    return Sandbox.create(timeout=900)


@pytest.fixture
def new_node(tmp_path_factory):
    """Starts a node for this test alone, with `Node`'s options, and points the SDK at it."""
    with ExitStack() as nodes:

        def start(**options):
            node = Node(tmp_path_factory.mktemp("node"), **options)
            nodes.callback(lambda: print(node.log()[-4000:]))
            nodes.enter_context(node).use()
            return node

        yield start


@pytest.fixture
def released(monkeypatch):
    """Within `with released():`, the `aenv` that nodes run is that of the released commit."""
    binary = released_binary()

    @contextmanager
    def within():
        with monkeypatch.context() as patch:
            patch.setenv("AENV_BIN", str(binary))
            yield

    return within


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def shared_builder(tmp_path_factory, registry):
    config = f'[image.resolver]\nsearch_registries = ["{registry.host}"]\n'
    with Node(tmp_path_factory.mktemp("builder"), config=config) as node:
        yield node


@pytest.fixture
def builder(shared_builder):
    """A node that finds images in `registry`. Its cached steps stay, since each saves a boot."""
    shared_builder.use()
    yield shared_builder
    shared_builder.delete_everything()


@pytest.fixture(scope="session")
def busybox(tmp_path_factory):
    """A layer with no bash, glibc or `user` account."""
    return busybox_layer(tmp_path_factory.mktemp("busybox"))
