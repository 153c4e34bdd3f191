"""The manifests and discovery, on a real API server. Nodes are stand-ins, and no kubelet runs."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from harness import repository, wait_until
from harness.gateway import Gateway
from harness.kubernetes import Kubernetes
from harness.mock_node import MockNode

MANIFESTS = repository() / "deploy/kubernetes"
KEYS = {"AENV_API_KEY": f"e2b_{secrets.token_hex(20)}", "AENV_CLUSTER_KEY": secrets.token_hex(32)}
STRICT = ["--validate=strict", "--warnings-as-errors"]
#: A kubelet takes a pod of this priority for critical.
NEVER_EVICTED = 2_000_000_000
# Kubernetes takes no loopback address for an endpoint.
ADDRESSES = ["198.19.0.1", "198.19.0.2", "fd00:ae::3"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("apply", "--kustomize", MANIFESTS, *STRICT)
        yield server


@pytest.fixture
def kubernetes(server):
    yield server
    server.kubectl("delete", "endpointslices", "--all")


@pytest.fixture
def nodes():
    with ExitStack() as stack:
        for address in ADDRESSES:
            where = [address, "dev", "lo", *(["nodad"] if ":" in address else [])]
            subprocess.run(["ip", "address", "add", *where], check=True)
            stack.callback(subprocess.run, ["ip", "address", "flush", "dev", "lo", "to", address])
        yield [stack.enter_context(MockNode(address)) for address in ADDRESSES]


def new_gateway(kubernetes, directory, account=None):
    """With the configuration and the service account that the Deployment gives it."""
    pod = kubernetes.get("deployment", "aenv-gateway")["spec"]["template"]["spec"]
    files = kubernetes.get("configmap", pod["volumes"][0]["configMap"]["name"])["data"]
    gateway = Gateway(directory, {**KEYS, "PATH": os.environ["PATH"]}, config=files["gateway.toml"])
    gateway.wrapper = kubernetes.as_pod(account or pod["serviceAccountName"])
    return gateway


@pytest.fixture
def gateway(kubernetes, tmp_path):
    with new_gateway(kubernetes, tmp_path) as gateway:
        yield gateway


def publish(kubernetes, name, *endpoints, service="aenv-nodes"):
    """Writes a slice. Each of `endpoints` is a node and its conditions."""
    labels = {"kubernetes.io/service-name": service}
    slice = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": labels},
        "addressType": "IPv6" if ":" in endpoints[0][0].address else "IPv4",
        "endpoints": [{"addresses": [node.address], "conditions": it} for node, it in endpoints],
    }
    kubernetes.kubectl("apply", "--filename=-", given=slice)


def placed(gateway, nodes):
    """The nodes that take a sandbox when each is wished for."""
    takers = set()
    for node in nodes:
        wish = {"X-Aenv-Node": node.id}
        reply = gateway.request("POST", "/v2/sandboxes", {"templateID": "base"}, headers=wish)
        assert reply.status == 201, reply
        takers |= {it for it in nodes if reply.json()["sandboxID"] in it.sandboxes}
    return takers


def test_gateway_follows_every_endpoint_and_places_on_the_ready_ones(kubernetes, nodes, gateway):
    ready, leaving, late = nodes
    publish(kubernetes, "a", (ready, {"ready": True}), (leaving, {"terminating": True}))
    publish(kubernetes, "b", (late, {"ready": False}))
    gateway.wait_for("ready", ready.id)
    gateway.wait_for("unschedulable", leaving.id, late.id)
    assert placed(gateway, nodes) == {ready}
    assert [gateway.owner(node.sandboxes[0]) for node in nodes] == [node.id for node in nodes]

    publish(kubernetes, "b", (late, {"ready": True}))
    gateway.wait_for("ready", late.id)
    assert placed(gateway, nodes) == {ready, late}

    kubernetes.kubectl("delete", "endpointslice", "a")
    gateway.wait_for("unreachable", ready.id, leaving.id)
    assert placed(gateway, nodes) == {late}


def test_sandbox_is_not_denied_while_a_node_has_no_pod(kubernetes, nodes, tmp_path):
    def expect_nodes(count):
        patch = json.dumps({"status": {"desiredNumberScheduled": count}})
        kubernetes.kubectl("patch", "daemonset/aenv-node", "--subresource=status", "--patch", patch)

    def status(sandbox):
        return gateway.request("GET", f"/sandboxes/{sandbox}").status

    present, podless, _ = nodes
    expect_nodes(2)
    publish(kubernetes, "a", (present, {}))
    with new_gateway(kubernetes, tmp_path) as gateway, ExitStack() as stack:
        stack.callback(expect_nodes, 0)
        gateway.wait_for("ready", present.id)
        assert (status(present.sandboxes[0]), status(podless.sandboxes[0])) == (200, 503)

        publish(kubernetes, "b", (podless, {}))
        gateway.wait_for("ready", podless.id)
        assert status(podless.sandboxes[0]) == 200
        wait_until(lambda: status(secrets.token_hex(16)) == 404, "every node can be asked")


@pytest.mark.full
def test_last_list_stands_while_the_api_server_is_away(kubernetes, nodes, gateway):
    first, second, stranger = nodes
    publish(kubernetes, "other", (stranger, {}), service="another")
    publish(kubernetes, "a", (first, {}))
    gateway.wait_for("ready", first.id)

    kubernetes.kill()
    wait_until(lambda: "cannot watch" in gateway.log(), "the gateway has noticed")
    assert placed(gateway, nodes) == {first}
    assert gateway.owner(first.sandboxes[0]) == first.id

    kubernetes.start()
    publish(kubernetes, "a", (second, {}))
    gateway.wait_for("ready", second.id)
    gateway.wait_for("unreachable", first.id)
    assert stranger.id not in gateway.fleet()


@pytest.mark.full
def test_role_is_needed_and_gives_nothing_else(kubernetes, nodes, tmp_path):
    publish(kubernetes, "a", (nodes[0], {}))
    kubernetes.kubectl("create", "serviceaccount", "powerless")
    with new_gateway(kubernetes, tmp_path, "powerless") as gateway:
        wait_until(lambda: "forbidden" in gateway.log(), "the gateway says why it has no nodes")
        assert gateway.request("GET", f"/sandboxes/{nodes[0].sandboxes[0]}").status == 503

    def rights(account):
        user = f"--as=system:serviceaccount:aenv-system:{account}"
        listed = kubernetes.kubectl("auth", "can-i", "--list", user)
        return {" ".join(line.split()) for line in listed.splitlines()}

    granted = rights("aenv-gateway") - rights("powerless")
    readable = ("endpointslices.discovery.k8s.io", "daemonsets.apps")
    assert granted == {f"{it} [] [] [list watch]" for it in readable}


@pytest.mark.full
def test_gateway_outside_a_pod_says_so(tmp_path):
    gateway = Gateway(tmp_path, KEYS, config=(MANIFESTS / "gateway.toml").read_text())
    with pytest.raises(RuntimeError, match="only in a pod"), gateway:
        pass


@pytest.mark.full
def test_validation_would_catch_a_misspelt_field(kubernetes):
    nodes = kubernetes.get("daemonset", "aenv-node")
    nodes["spec"]["template"]["spec"]["containers"][0]["readinesProbe"] = {}
    with pytest.raises(RuntimeError, match="readinesProbe"):
        kubernetes.kubectl("replace", "--filename=-", *STRICT, given=nodes)


@pytest.mark.full
def test_controllers_make_the_pods_and_the_gateway_follows_a_replacement(
    kubernetes, nodes, gateway
):
    def pods(name):
        return kubernetes.get("pods", f"--selector=app.kubernetes.io/name={name}")["items"]

    def run_pod(address):
        """What a scheduler and a kubelet would do for the DaemonSet's pod."""
        (pod,) = wait_until(lambda: pods("aenv-node"), "the DaemonSet has a pod")
        name = pod["metadata"]["name"]
        assert pod["spec"]["priority"] >= NEVER_EVICTED
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "host"}}
        route = f"/api/v1/namespaces/aenv-system/pods/{name}/binding"
        kubernetes.kubectl("create", "--raw", route, "--filename=-", given=binding)
        conditions = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIPs": [{"ip": address}], "conditions": conditions}
        patch = json.dumps({"status": {**status, "podIP": address}})
        kubernetes.kubectl("patch", "pod", name, "--subresource=status", "--patch", patch)
        return name

    labels = {"aenv/node": "true", "kubernetes.io/arch": "amd64"}
    host = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "host", "labels": labels}}
    kubernetes.kubectl("create", "--filename=-", given=host)
    kubernetes.kubectl("taint", "node", "host", "any=taint:NoExecute")
    old, new, _ = nodes
    # The next pod has another address, and the same home.
    new.id, new.sandboxes = old.id, old.sandboxes
    controllers = ["serviceaccount", "daemonset", "deployment", "replicaset", "endpointslice"]
    with kubernetes.controllers(*controllers):
        wait_until(lambda: len(pods("aenv-gateway")) == 2, "the gateways' pods are admitted")
        name = run_pod(old.address)
        gateway.wait_for("ready", old.id)

        kubernetes.kubectl("delete", "pod", name, "--wait=false")
        gateway.wait_for("unschedulable", old.id)
        assert gateway.owner(old.sandboxes[0]) == old.id
        kubernetes.kubectl("delete", "pod", name, "--force", "--grace-period=0")
        gateway.wait_for("unreachable", old.id)

        run_pod(new.address)
        gateway.wait_for("ready", old.id)
        assert gateway.fleet()[old.id]["url"] == f"http://{new.address}:8000"
        assert gateway.owner(old.sandboxes[0]) == old.id
