"""A single node's tests, unchanged, through a gateway in front of two nodes."""

import runpy
from functools import partial
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import Cluster, Gateway, Node
from harness.gateway import listing

pytestmark = pytest.mark.full

HERE = Path(__file__).parent
CONFIG = """
[gateway]
tls_cert_path = "cert.pem"
tls_key_path = "key.pem"
node_timeout_secs = 30
[scheduler]
strategy = "round_robin"
"""
#: These look at a node's host, start a node of their own, or expect a cluster of one.
OF_ONE_NODE = {
    "test_a_paused_sandbox_has_no_vm_and_takes_no_commands",
    "test_a_mass_expiry_saves_a_few_at_a_time_and_holds_up_no_client",
    "test_a_strict_pause_leaves_a_silent_guest_running",
    "test_an_emulated_kernel_avoids_the_instruction_that_qemu_gets_wrong",
    "test_a_config_key_makes_killing_the_default",
    "test_the_node_describes_itself_and_counts_its_sandboxes",
    "test_without_configuration_a_local_client_is_given_names_under_localhost",
    "test_the_sandbox_that_builds_base_is_hidden_during_and_after_its_life",
    "test_a_bad_certificate_or_domain_stops_a_successor_before_it_takes_over",
    "test_a_websocket_outlives_a_takeover",
    # It expects one hop in X-Forwarded-For.
    "test_every_form_of_routing_reaches_the_server_with_the_path_as_sent",
}
TOPICS = "commands errors files fork javascript lifetime observing pause proxy snapshots"
MODULES = {topic: runpy.run_path(str(HERE / f"test_{topic}.py")) for topic in TOPICS.split()}
PROXY = MODULES["proxy"]
refused = MODULES["errors"]["refused"]
for module in MODULES.values():
    globals().update(
        (name, test)
        for name, test in module.items()
        if name.startswith("test_") and name not in OF_ONE_NODE
    )


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with Cluster(directory, 2, repository="directory") as cluster:
        gateway = Gateway(directory / "gateway", cluster.env, *listing(cluster.urls), config=CONFIG)
        gateway.env["AENV_SANDBOX_PROXY_DOMAINS"] = f"{PROXY['DOMAIN']}:{gateway.port},second.test"
        PROXY["issue_certificate"](gateway.directory)
        gateway.vms = lambda: {pid: it for node in cluster.nodes for pid, it in node.vms().items()}
        gateway.vmms = gateway.vms
        gateway.vm_pid = partial(Node.vm_pid, gateway)
        with gateway:
            gateway.wait_for("ready", *(node.id for node in cluster.nodes))
            yield gateway


@pytest.fixture
def node(gateway, request):
    gateway.use()
    if request.node.originalname not in PROXY:
        gateway.delete_everything()
    elif not any("servers" in row["snapshotID"] for row in gateway.snapshots()):
        PROXY["snapshot_servers"](gateway.directory)
    yield gateway
    for row in gateway.sandboxes():
        Sandbox.kill(row["sandboxID"])


@pytest.fixture
def sandbox(node, request):
    return Sandbox.create("servers" if request.node.originalname in PROXY else "base", timeout=900)
