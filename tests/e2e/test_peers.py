"""Nodes fetch layers from each other, and from the origin when they cannot."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from harness import Cluster, aenv_binary, wait_until
from harness.images import MIB, noise, output, pull, read_noise
from harness.isolation import free_port
from harness.registry import Registry, build_layout

pytestmark = pytest.mark.full

PORT = 7946
#: In stripes of 4 MiB, enough that each node is all but sure to keep some.
NOISE_MIB = 96


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), 0, repository="directory") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def origin(cluster):
    with Registry(cluster.directory / "origin", address=cluster.address) as registry:
        yield registry


@pytest.fixture(scope="module")
def private(cluster):
    with Registry(cluster.directory / "private", address=cluster.address, login=True) as registry:
        yield registry


@pytest.fixture(scope="module")
def started(cluster, origin, private):
    """Three nodes that only a scheduler has told of each other, and that then do without it."""
    cluster.config = (
        f'[image.resolver]\ninsecure_registries = ["{origin.host}", "{private.host}"]\n'
        "[ublk.overlaybd]\ndownload_enable = false\n"
        # On a busy host the registry is slow, and its keepers would be taken for slow with it.
        "[p2p]\nenabled = true\nlookup_timeout_ms = 10000\nfetch_timeout_ms = 120000\n"
    )
    for _ in range(3):
        node = cluster.add(start=False)
        node.env["AENV_P2P_LISTEN_ADDR"] = peer(node)
        node.start(wait=False)
    for node in cluster.nodes:
        node.wait_healthy()
    assert [sharing(node)["connected"] for node in cluster.nodes] == [[], [], []]
    command = [aenv_binary(), "scheduler", f"--listen=127.0.0.1:{free_port()}"]
    command += [f"--node={url}" for url in cluster.urls]
    with subprocess.Popen(command, env=os.environ | cluster.env) as scheduler:
        try:
            await_mesh(cluster.nodes)
        finally:
            scheduler.kill()
    return cluster.nodes


@pytest.fixture
def nodes(started):
    await_mesh(started)
    yield started
    for node in started:
        node.delete_everything()


@pytest.fixture
def new_image(origin, busybox, tmp_path):
    """Pushes an image that no node has. Gives its name and its files' MD5s."""

    def push(seed, mib=NOISE_MIB, registry=origin):
        sums = noise(tmp_path / f"noise{seed}", mib // 4, 4 * MIB, seed)
        layout = build_layout(tmp_path / f"layout{seed}", [busybox, tmp_path / f"noise{seed}"])
        return registry.push(layout, f"plain:{seed}"), sums

    return push


def peer(node):
    return f"{node.address}:{PORT}"


def sharing(node):
    return node.cluster_request("GET", "/peers").json()


def await_mesh(nodes):
    def is_whole(node):
        now = sharing(node)
        return len(now["connected"]) == len(nodes) - 1 and not now["shunned"]

    wait_until(lambda: all(map(is_whole, nodes)), "every node uses every other", timeout=300)


def start(node, **body):
    """Unlike the harness's `start_cold`, it can run for several nodes at once."""
    route = "/v2/sandboxes" if "templateID" in body else "/sandboxes-cold"
    reply = node.request("POST", route, {"timeout": 900, "secure": True, **body})
    assert reply.status == 201, reply
    urls = {"api_url": node.url, "sandbox_url": node.url}
    return Sandbox.connect(reply.json()["sandboxID"], timeout=900, api_key=node.api_key, **urls)


def read_on_all(nodes, **body):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(lambda node: read_noise(start(node, **body)), nodes))


def make_lazy(node, registry, image):
    name = image.replace("plain", "lazy")
    source = start(node, image=image, memoryMB=128)
    node.cli("push", source.create_snapshot().snapshot_id, name)
    node.delete_everything()
    return name


def size_of(registry, image):
    manifest = registry.manifest(image)
    return sum(blob["size"] for blob in [manifest["config"], *manifest["layers"]])


@contextmanager
def frozen(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("kind", ["ordinary", "lazy"])
def test_three_nodes_that_start_an_image_at_once_draw_it_once(nodes, origin, new_image, kind):
    image, sums = new_image(seed=len(kind))
    if kind == "lazy":
        image = make_lazy(nodes[0], origin, image)
    origin.reset()
    assert read_on_all(nodes, image=image, memoryMB=128) == [sums] * 3
    ratio = origin.blob_bytes() / size_of(origin, image)
    print(f"three nodes drew {ratio:.3f} times the {kind} image's bytes")
    assert 0.9 < ratio <= 1.3


def test_what_a_peer_has_read_of_a_snapshot_is_read_without_the_repository(nodes, cluster):
    first, second, third = nodes
    source = start(first, templateID="base")
    digest = output(source, "head -c 8M /dev/urandom | tee big | md5sum; sync")
    body = {"name": "shared", "memory": False}
    assert first.request("POST", f"/sandboxes/{source.sandbox_id}/snapshots", body).status == 201
    assert output(start(second, templateID="shared"), "md5sum < big") == digest
    copy = start(third, templateID="shared")
    layers = cluster.store / "layers"
    output(copy, "md5sum < /dev/null")
    layers.rename(cluster.store / "away")
    try:
        assert output(copy, "md5sum < big") == digest
    finally:
        (cluster.store / "away").rename(layers)


def test_node_without_the_login_gets_no_private_layer_from_those_with_it(nodes, private, new_image):
    first, second, third = nodes
    for node in (first, second):
        private.write_docker_config(node.directory / "docker")
    image, _ = new_image(seed=1, mib=16, registry=private)
    assert "image" in pull(first, image) and "image" in pull(second, image)
    assert pull(third, image)["error"]["code"] == 400
    assert sharing(first)["shunned"] == []


def test_peer_that_is_frozen_or_cut_off_fails_no_start(nodes, cluster, origin, new_image):
    first, second, third = nodes
    image, sums = new_image(seed=2)
    with frozen(third), cluster.partitioned(second, only=[first]):
        assert read_noise(start(first, image=image, memoryMB=128)) == sums
        wait_until(lambda: sharing(first)["connected"] == [], "it has given both up")


def test_guest_reads_on_without_its_node_and_a_successor_rejoins(nodes, origin, new_image):
    first, second, _ = nodes
    image, sums = new_image(seed=3, mib=16)
    image = make_lazy(second, origin, image)
    sandbox = start(first, image=image, memoryMB=128)
    origin.reset()
    sandbox.commands.run("sleep 3; md5sum /noise/* > /sums", background=True).disconnect()
    first.kill()
    wait_until(lambda: origin.blob_bytes() > 15 * MIB, "the daemon has read from the origin")
    first.start()
    expected = sorted(sums.values())
    wait_until(lambda: sorted(output(sandbox, "cat /sums").split()[::2]) == expected, "it is read")
    await_mesh(nodes)

    first.take_over()
    wait_until(lambda: first.log().count("sharing layers with peers") == 3, "it has the port")
    await_mesh(nodes)
