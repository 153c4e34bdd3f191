"""Registries and buckets that keep the rules of the real ones."""

import shutil
import subprocess

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.bucket import StrictBucket
from harness.images import await_commit, detail, output, start_cold
from harness.registry import Registry, build_layout


@pytest.fixture
def bucket():
    with StrictBucket() as bucket:
        yield bucket
        print(*bucket.log[-100:], sep="\n")


def test_commits_meet_no_limit_of_a_bucket_and_wait_for_no_collection(
    bucket, new_node, busybox, registry, tmp_path
):
    node = new_node(config=bucket.node_config(), env=bucket.node_env())
    image = registry.push(build_layout(tmp_path / "layout", [busybox]), "committed:1")
    sandbox = start_cold(node, image, memoryMB=128)
    snapshots = [sandbox.create_snapshot().snapshot_id for _ in range(4)]
    await_commit(node, snapshots[-1])
    assert [it for it in bucket.log if it[0] != "DELETE" and it[2] == 429] == []
    listings = [key for method, key, _ in bucket.log if method == "LIST"]
    assert listings.count("snapshots/") == 1, "only the node's start has looked at them all"

    with bucket.stalled("layers/sha256/") as asked:
        Sandbox.delete_snapshot(snapshots.pop())
        assert asked.wait(120)
        last = sandbox.create_snapshot().snapshot_id
        assert detail(node, last)["committed"]
    assert output(Sandbox.create(last), "echo whole") == "whole"

    node.delete_everything()
    own = {"repository.json", "active.json", "held.json"}
    wait_until(lambda: {it.rpartition("/")[2] for it in bucket.names()} == own, "all is freed")


@pytest.mark.full
def test_idle_node_asks_the_same_of_a_repository_of_any_size(bucket, new_node):
    new_node(config=bucket.node_config(), env=bucket.node_env())
    wait_until(lambda: ("LIST", "layers/sha256/", 200) in bucket.log, "it has collected")
    bucket.objects.update({f"snapshots/other-{number}/vmstate": b"" for number in range(80_000)})
    bucket.log.clear()
    wait_until(lambda: bucket.log.count(("LIST", "withdrawn/", 200)) >= 2, "it has swept twice")
    assert {key for _, key, _ in bucket.log} == {"condemned/", "withdrawn/"}


@pytest.fixture
def self_signed(tmp_path):
    """A registry whose certificate is made as Docker's manual says. Loopback would need none."""
    address, files = "192.0.2.44", (tmp_path / "domain.crt", tmp_path / "domain.key")
    recipe = "openssl req -newkey rsa:2048 -nodes -sha256 -x509 -days 365 -subj /CN=registry"
    names = ["-addext", f"subjectAltName = IP:{address}", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*recipe.split(), *names], check=True, capture_output=True)
    subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
    try:
        with Registry(tmp_path / "self-signed", address=address, tls=files) as registry:
            yield registry
    finally:
        subprocess.run(["ip", "address", "delete", f"{address}/32", "dev", "lo"], check=True)


def test_image_comes_through_a_mirror_outlasts_an_outage_and_goes_to_a_self_signed_registry(
    new_node, busybox, self_signed, tmp_path
):
    with Registry(tmp_path / "origin") as origin, Registry(tmp_path / "mirror") as mirror:
        mirror.push(build_layout(tmp_path / "layout", [busybox]), "team/app:1")
        image = f"{origin.host}/team/app:1"
        node = new_node(config=f'[image.resolver.mirrors]\n"{origin.host}" = ["{mirror.host}"]\n')
        start_cold(node, image).kill()
    sandbox = start_cold(node, image)
    assert "which it last meant" in node.log()

    lazy = f"{self_signed.host}/lazy:1"
    refused = node.request("POST", "/sandboxes-cold", {"image": lazy})
    assert f"certs.d/{self_signed.host}/ca.crt" in refused.json()["message"]
    certs = node.directory / "docker/certs.d" / self_signed.host
    certs.mkdir(parents=True)
    shutil.copy(tmp_path / "domain.crt", certs / "ca.crt")
    output(sandbox, "echo pushed > /note; sync")
    node.cli("push", sandbox.create_snapshot().snapshot_id, lazy)
    # The block daemon reads this one.
    assert output(start_cold(node, lazy), "cat /note") == "pushed"
