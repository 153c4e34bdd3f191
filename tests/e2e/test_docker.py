"""The recipe in `templates/docker`: containers in a sandbox, and a fork of a running stack."""

import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import Node, repository, standins, wait_until
from harness.images import output
from harness.internet import ONE, RESOLVER, Internet
from harness.witness import LIFETIME

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]

STACK = """
services:
  db:
    image: postgres
    pull_policy: never
    user: postgres
    stop_signal: SIGKILL
    command: >
      sh -c 'echo host all all all trust >>/etc/postgresql/15/main/pg_hba.conf;
      exec /usr/lib/postgresql/15/bin/postgres -D /etc/postgresql/15/main -h "*" -c jit=off'
    tmpfs: /run/postgresql
    volumes: [data:/var/lib/postgresql]
  app:
    image: postgres
    pull_policy: never
    environment: {PGHOST: db, PGUSER: postgres}
    command: sleep infinity
    stop_signal: SIGKILL
    depends_on: [db]
volumes:
  data:
"""


@pytest.fixture(scope="module")
def shared_node(registry, tmp_path_factory):
    config = f"""
        [image.resolver]
        search_registries = ["{registry.host}"]
        [network.egress]
        resolvers = ["{RESOLVER}"]
    """
    registry.push(standins.layout("docker"), "debian:trixie-slim")
    with (
        Internet(tmp_path_factory.mktemp("internet")),
        Node(tmp_path_factory.mktemp("docker"), config=config) as node,
    ):
        node.cli("build", str(repository() / "templates/docker"), "--name=docker", "--memory=2048")
        yield node


@pytest.fixture
def sandbox(shared_node):
    shared_node.use()
    yield Sandbox.create("docker", timeout=LIFETIME)
    for left in shared_node.sandboxes():
        Sandbox.kill(left["sandboxID"])


def import_image(sandbox, tar, name):
    with tar.open("rb") as content:
        sandbox.files.write("image.tar", content, request_timeout=0)
    output(sandbox, f"docker import image.tar {name} && rm image.tar")


def test_containers_have_overlay2_ports_names_and_loop_devices(
    shared_node, sandbox, busybox, tmp_path
):
    import_image(
        sandbox, Path(shutil.make_archive(tmp_path / "busybox", "tar", busybox)), "busybox"
    )
    assert output(sandbox, "whoami; docker info -f '{{.Driver}}'").split() == ["user", "overlay2"]

    sandbox.files.write("web/Dockerfile", "FROM busybox\nRUN echo served >/tmp/index.html\n")
    output(sandbox, "docker build -t web web && docker run -d -p 8080:80 web httpd -f -h /tmp")
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    wait_until(
        lambda: shared_node.request("GET", "/", headers=route).body == b"served\n", "it serves"
    )
    assert "--dport 8080" in output(sandbox, "sudo iptables -t nat -S DOCKER")

    output(sandbox, "docker network create own")
    for network in ("bridge", "own"):
        assert output(sandbox, f"docker run --rm --net {network} busybox wget -qO- one.test") == ONE

    loop = "truncate -s 1M /f; d=$(losetup -f); losetup $d /f; echo looped >$d; sync; head -n1 /f"
    assert output(sandbox, f"docker run --rm --privileged busybox sh -ec '{loop}'") == "looped"


def test_each_fork_of_a_compose_stack_has_its_own_data(sandbox, tmp_path):
    def sql(copy, statement):
        return output(copy, f'docker compose exec -T app psql -Atqc "{statement}"').split()

    def await_database(copy):
        wait = (
            "until docker compose exec -T app pg_isready; do docker compose exec -T db true; done"
        )
        output(copy, f"(set -e; {wait}); test $? = 0 || ! docker compose logs >&2")

    image = standins.unpack("postgres", tmp_path)
    # An emulated guest is slow to unpack them, and they are half of the image.
    unused = ["*/libLLVM-14.so.1", "*/libz3.so.4", "./usr/share/i18n", "*/15/lib/bitcode"]
    subprocess.run(["tar", "--delete", "--wildcards", "--file", image, *unused], check=True)
    import_image(sandbox, image, "postgres")
    sandbox.files.write("compose.yaml", STACK)
    output(sandbox, "docker compose up --detach")
    await_database(sandbox)
    sql(sandbox, "create table notes (note text); insert into notes values ('shared')")
    started = sql(sandbox, "select pg_postmaster_start_time()")

    copies = dict(zip("abc", [sandbox, *sandbox.fork(count=2, timeout=LIFETIME)], strict=True))
    for name, copy in copies.items():
        sql(copy, f"insert into notes values ('{name}')")
    for name, copy in copies.items():
        assert sql(copy, "select * from notes; select pg_postmaster_start_time()") == [
            "shared",
            name,
            *started,
        ]

    # What a copy has is on its own disk too.
    output(copies["b"], "docker compose down && sync && echo 3 | sudo tee /proc/sys/vm/drop_caches")
    output(copies["b"], "docker compose up --detach")
    await_database(copies["b"])
    assert sql(copies["b"], "select * from notes") == ["shared", "b"]
