"""A real node and gateway on a real etcd, which wants a certificate and a login."""

import secrets

import pytest
from e2b import Sandbox

from harness import Node, certificates, wait_until
from harness.etcd import Etcd
from harness.gateway import Gateway

KEYS = {"AENV_API_KEY": f"e2b_{secrets.token_hex(20)}", "AENV_CLUSTER_KEY": secrets.token_hex(32)}
LOGIN = 'prefix = "/ours/"\nuser = "aenv"\npassword_file = "password"\n'
PASSWORD = "open sesame"


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path / "etcd", tls=certificates.issue(tmp_path / "tls")) as etcd:
        etcd.ctl("user", "add", "root:root")
        etcd.ctl("user", "add", f"aenv:{PASSWORD}")
        etcd.ctl("role", "add", "aenv")
        etcd.ctl("role", "grant-permission", "aenv", "--prefix", "readwrite", "/ours/")
        etcd.ctl("user", "grant-role", "aenv", "aenv")
        etcd.ctl("auth", "enable")
        etcd.ctl_options = ["--user=root:root"]
        yield etcd


def new_gateway(etcd, directory, password=PASSWORD):
    config = f'[discovery]\nmode = "etcd"\n[discovery.etcd]\n{etcd.settings()}{LOGIN}'
    gateway = Gateway(directory, KEYS, config=config)
    (directory / "password").write_text(f"\ufeff{password}\r\n")
    return gateway


@pytest.mark.full
def test_node_registers_through_outage_and_takeover_and_retires_when_drained(etcd, tmp_path):
    def bound():
        return {key.rpartition("/")[2] for key in etcd.values("/ours/") if "/sandboxes/" in key}

    def create(key):
        body = {"templateID": "base", "timeout": 900}
        return gateway.request("POST", "/v2/sandboxes", body, headers={"Idempotency-Key": key})

    node = Node(tmp_path / "node", env=KEYS)
    node.api_key, node.config = KEYS["AENV_API_KEY"], etcd.node_config(node.url) + LOGIN
    (node.directory / "password").write_text(PASSWORD)
    with node, new_gateway(etcd, tmp_path / "gateway") as gateway:
        name = (node.home / "node-id").read_text().strip()
        gateway.wait_for("ready", name)
        gateway.use()
        first = create("one").json()["sandboxID"]
        wait_until(lambda: bound() == {first}, "the sandbox is in etcd")

        etcd.kill()
        second = Sandbox.create(timeout=900)
        assert second.commands.run("echo here").stdout == "here\n"
        assert create("one").status == 503
        etcd.start()
        wait_until(lambda: bound() == {first, second.sandbox_id}, "etcd has caught up")
        assert create("one").json()["sandboxID"] == first

        old, node.process = node.process, node.spawn("--takeover")
        assert old.wait(timeout=300) == 0
        second.kill()
        wait_until(lambda: bound() == {first}, "the successor writes")

        # A stop alone keeps the node known, so its sandbox is not denied.
        assert node.stop() == 0
        gateway.wait_for("unreachable", name)
        assert bound() == {first}
        assert gateway.request("GET", f"/sandboxes/{first}").status in (502, 503)
        node.start()
        gateway.wait_for("ready", name)

        assert gateway.request("DELETE", f"/sandboxes/{first}").status == 204
        gateway.cli("node", "drain", name)
        gateway.wait_for("draining", name)
        assert node.stop() == 0
        assert etcd.values("/ours/nodes/") == {}
        wait_until(lambda: not gateway.fleet(), "the gateway has forgotten the node")
        assert PASSWORD not in node.log() + gateway.log()


@pytest.mark.full
def test_wrong_password_and_wrong_authority_are_named(etcd, tmp_path):
    with new_gateway(etcd, tmp_path / "gateway", "guess") as gateway:
        wait_until(lambda: "authentication failed" in gateway.log(), "the login is blamed")
        assert "guess" not in gateway.log()
    gateway = new_gateway(etcd, tmp_path / "gateway")
    other = certificates.issue(tmp_path / "other")
    gateway.config = gateway.config.replace(str(etcd.tls / "ca.crt"), str(other / "ca.crt"))
    with gateway:
        wait_until(lambda: "invalid peer certificate" in gateway.log(), "the certificate is blamed")


@pytest.mark.parametrize(
    ("config", "env", "words"),
    [
        ('[cluster.etcd]\nendpoints = ["http://127.0.0.1:1"]', KEYS, "cluster.advertise_url"),
        ('[cluster]\nadvertise_url = "http://127.0.0.1:1"', KEYS, "[cluster.etcd]"),
        ('[cluster]\nadvertise_url = "127.0.0.1:1"', KEYS, "a scheme, a host and a port"),
        ('[cluster.etcd]\npassword = "hunter2"', KEYS, "password_file"),
        (
            '[cluster.etcd]\nendpoints = ["http://127.0.0.1:1"]',
            {"AENV_CLUSTER_ADVERTISE_URL": "http://127.0.0.1:1"},
            "AENV_CLUSTER_KEY",
        ),
        (
            '[cluster.etcd]\nendpoints = ["https://127.0.0.1:1"]\nca_file = "config.toml"',
            {**KEYS, "AENV_CLUSTER_ADVERTISE_URL": "http://127.0.0.1:1"},
            "config.toml is not PEM",
        ),
    ],
)
def test_node_refuses_settings_with_which_it_could_not_register(tmp_path, config, env, words):
    node = Node(tmp_path, config=config, env=env)
    assert node.spawn().wait(timeout=60) == 1
    assert words in node.log() and "hunter2" not in node.log()
