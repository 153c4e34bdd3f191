"""A guest reaches what its policy allows and nothing else, even as root, and even with no node."""

import json
import os
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import ALL_TRAFFIC, Sandbox

from harness import Node, wait_until
from harness.failpoints import unanswered
from harness.internet import LINK, LINK_LOCAL, NODE, ONE, PRIVATE, RESOLVER, ROUTER, TWO, Internet

CONFIG = f"[network.egress]\nresolvers = ['{RESOLVER}']\n"
NO_POOLS = "pool.enabled = false\n"
STUB_PORT = 5300
GUEST, GATEWAY = "169.254.0.21", "169.254.0.22"
REFUSED, RESET, PROHIBITED = "ConnectionRefusedError", "ConnectionResetError", "OSError"
NO_NAME = "gaierror"
SCRIPT = Path(__file__).with_name("egress_guest.py").read_text()


def only(*allowed):
    return {"allow_out": list(allowed), "deny_out": [ALL_TRAFFIC]}


class Guest:
    """A sandbox with `egress_guest.py` running as root, which keeps its sockets between calls."""

    def __init__(self, sandbox=None, **options):
        self.sandbox = sandbox or Sandbox.create(timeout=900, **options)
        self.path = f"/sandboxes/{self.sandbox.sandbox_id}/network"
        if not sandbox:
            self.sandbox.files.write("/tmp/probe.py", SCRIPT)
            self.run("mkfifo in out; python3 -IS probe.py <>in 1<>out 2>&1 &")

    def run(self, command):
        return self.sandbox.commands.run(command, user="root", cwd="/tmp", timeout=300).stdout

    def send(self, *calls, results=0):
        """Makes `calls`, and waits for so many of the results that have not been read yet."""
        write = "".join(f"echo {shlex.quote(call)} >in; " for call in calls)
        read = f'for ((n = {results}; n; n--)); do read -r; echo "$REPLY"; done <out'
        return self.run(write + read).splitlines()

    def receive(self, count):
        return self.send(results=count)

    def expect(self, results):
        assert dict(zip(results, self.send(*results, results=len(results)), strict=True)) == results


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def address_of(node, sandbox):
    namespace = f"--net=/proc/{node.vm_pid(sandbox.sandbox_id)}/ns/net"
    (link,) = json.loads(run("nsenter", namespace, "ip", "-json", "-4", "address", "show", "out0"))
    return link["addr_info"][0]["local"]


def reconfigure(node, config):
    node.kill()
    node.config = config
    node.start()


@pytest.fixture(scope="module")
def mock_internet(tmp_path_factory):
    with Internet(tmp_path_factory.mktemp("internet")) as internet:
        internet.serve_on_node(STUB_PORT)
        yield internet


@pytest.fixture(scope="module")
def connected_node(mock_internet, tmp_path_factory):
    with Node(tmp_path_factory.mktemp("egress"), config=CONFIG) as node:
        yield node


@pytest.fixture
def internet(mock_internet):
    mock_internet.forget()
    return mock_internet


@pytest.fixture
def node(connected_node, internet):
    node = connected_node
    node.use()
    yield node
    if node.config != CONFIG or not node.running():
        # A retired front would wait for the SDK to close its idle connections.
        node.kill()
        node.kill_front()
        reconfigure(node, CONFIG)
    node.delete_everything()
    node.assert_no_leaks()
    wait_until(
        lambda: len(node.addresses()) == sum(node.ready_in_pools()),
        "no link is left but the pools'",
        timeout=30,
    )


@pytest.fixture
def without_pools(node):
    """For a test that counts links, of which a pool would hold some."""
    reconfigure(node, NO_POOLS + CONFIG)


def test_by_default_a_guest_reaches_the_internet_and_nothing_near(node, internet):
    neighbour = address_of(node, Sandbox.create(timeout=900))
    # Allowing a range that has them changes nothing.
    guest = Guest(network={"allow_out": [ALL_TRAFFIC]})
    own = address_of(node, guest.sandbox)
    assert {neighbour, own} <= node.addresses()
    near = [PRIVATE, LINK_LOCAL, NODE, GATEWAY, neighbour, own]
    guest.expect(
        {
            "http('one.test')": ONE,
            f"udp('{TWO}', bytes(5000))": "ok",
            "ask('two.test', by_tcp=True)": TWO,
            **{f"tcp('{host}')": REFUSED for host in near},
            f"tcp('{GATEWAY}', {node.port})": REFUSED,
            "tcp('192.0.2.1')": REFUSED,  # The host has no route there.
            f"udp('{PRIVATE}')": PROHIBITED,
            f"udp('{NODE}')": PROHIBITED,
        }
    )
    assert set(internet.connections) == {ONE, RESOLVER}


def test_allow_wins_and_a_new_policy_replaces_the_old_and_cuts_what_it_denies(node):
    guest = Guest(network={"deny_out": ["198.51.100.0/24"], "allow_out": [ONE]})
    guest.expect({"tcp('one.test')": "ok", f"tcp('{TWO}')": REFUSED})

    guest.sandbox.update_network({})
    guest.expect({f"hold(1, '{ONE}')": "ok", f"hold(2, '{TWO}')": "ok"})
    guest.expect({f"udp('{ONE}', name='udp')": "ok"})
    # The guest sends nothing on this connection, and must still learn of its end.
    guest.send("held[1].recv(1)")
    guest.sandbox.update_network({"deny_out": [ONE]})
    assert guest.receive(1) == [RESET]
    guest.expect(
        {"echo(held[2])": "ok", f"tcp('{ONE}')": REFUSED, f"udp('{ONE}', name='udp')": PROHIBITED}
    )

    guest.sandbox.update_network({"allow_internet_access": False})
    guest.expect({"held[2].recv(1)": RESET, "lookup('one.test')": NO_NAME})


def test_nothing_leaves_an_offline_guest_whatever_root_sends(node, internet):
    guest = Guest(allow_internet_access=False)
    guest.expect(
        {
            f"tcp('{ONE}')": REFUSED,
            "lookup('one.test')": NO_NAME,
            "ask('one.test', by_tcp=True)": REFUSED,
            f"ask('one.test', '{RESOLVER}')": PROHIBITED,
            f"udp('{ONE}', bytes(5000))": PROHIBITED,
            f"frame('{GUEST}', '{ONE}', b'raw')": "sent",
            f"frame('{NODE}', '{ONE}', b'forged')": "sent",
            "arp(20)": "sent",
        }
    )
    guest.sandbox.update_network(only(ONE))
    guest.expect(
        {
            f"frame('{NODE}', '{ONE}', b'forged')": "sent",
            f"frame('{GUEST}', '{TWO}', b'denied')": "sent",
            f"udp('{ONE}', b'with options', options=bytes([1] * 4))": "ok",
            f"frame('{GUEST}', '{ONE}', b'allowed')": "sent",
            f"udp('{ONE}', b'last')": "ok",
        }
    )
    seen = (internet.datagrams, internet.connections, internet.queries)
    assert seen == ([b"allowed", b"last"], [], [])
    vmm = node.vm_pid(guest.sandbox.sandbox_id)
    assert Path(f"/proc/{vmm}/net/if_inet6").read_text() == "", "neither link speaks IPv6"
    assert "192.0.2." not in Path(f"/proc/{vmm}/net/arp").read_text(), "the table is the host's"


def test_domains_pass_by_name_and_only_to_where_the_name_leads(node, internet):
    guest = Guest(network=only("*.one.test", "private.test"))
    guest.sandbox.files.write("/tmp/ca.pem", internet.certificate.read_text())
    curl = "curl -s --cacert ca.pem"
    tls = guest.run(
        f"{curl} https://a.one.test; echo; {curl} --resolve a.one.test:443:{TWO} https://a.one.test"
        f"; echo; {curl} --resolve two.test:443:{ONE} https://two.test || echo failed"
    )
    assert tls.split() == [ONE, ONE, "failed"]
    guest.expect(
        {
            "http('a.one.test')": ONE,
            f"http('{TWO}', 'a.one.test')": ONE,
            f"http('{ONE}', 'one.test')": RESET,
            f"http('{ONE}')": RESET,
            f"http('{ONE}', 'private.test')": RESET,
            "http('private.test')": REFUSED,
            "tcp('a.one.test')": REFUSED,
            "lookup('two.test')": NO_NAME,
            "ask('A.oNe.test', extra=b'smuggled')": ONE,
            "ask('a.one.test', by_tcp=True)": ONE,
            "ask('smuggled.two.test')": "code 3",
            f"ask('two.test', '{RESOLVER}')": PROHIBITED,
            "hold(1, 'a.one.test', 80)": "ok",
        }
    )
    assert set(internet.connections) == {ONE, RESOLVER}
    assert not [q for q in internet.queries if b"smuggled" in q or b"two" in q or b"oNe" in q]

    guest.sandbox.update_network({**only("a.one.test"), "dns_servers": [RESOLVER]})
    guest.expect({"echo(held[1])": "ok", f"ask('two.test', '{RESOLVER}')": TWO})
    guest.sandbox.update_network(only("two.test"))
    guest.expect({"held[1].recv(1)": RESET, "http('two.test')": TWO})


def test_the_policy_is_kept_across_pause_fork_and_rewind(node):
    guest = Guest()
    guest.expect({f"hold(1, '{ONE}')": "ok"})
    snapshot = guest.sandbox.create_snapshot().snapshot_id
    guest.sandbox.update_network(only(ONE))
    kept = {f"tcp('{ONE}')": "ok", f"tcp('{TWO}')": REFUSED}

    guest.sandbox.pause()
    assert node.request("PUT", guest.path, {}).status == 409
    guest.sandbox.connect()
    guest.expect({**kept, "echo(held[1])": RESET})
    (child,) = guest.sandbox.fork(timeout=900)
    Guest(child).expect(kept)
    rewind = f"/aenv/sandboxes/{guest.sandbox.sandbox_id}/rewind"
    reply = node.request("POST", rewind, {"snapshotID": snapshot})
    assert reply.status < 300, reply
    guest.expect(kept)


def test_a_sandbox_from_a_snapshot_has_its_policy_unless_its_create_gives_one(node):
    snapshot = Guest(allow_internet_access=False).sandbox.create_snapshot().snapshot_id
    Guest(Sandbox.create(snapshot)).expect(
        {f"tcp('{ONE}')": REFUSED, "lookup('one.test')": NO_NAME}
    )
    Guest(Sandbox.create(snapshot, allow_internet_access=True)).expect({"tcp('one.test')": "ok"})
    narrowed = Guest(Sandbox.create(snapshot, network=only(TWO)))
    narrowed.expect({f"tcp('{ONE}')": REFUSED, f"tcp('{TWO}')": "ok"})


def test_traffic_goes_on_without_a_node_and_the_next_loads_what_was_only_journalled(node, internet):
    guest = Guest(network={"deny_out": [TWO]})
    guest.expect({f"hold(1, '{ONE}')": "ok"})
    # The guest takes its cue from the mock internet.
    guest.send("wait_for_name('cue.test')", "echo(held[1])", "tcp('one.test')", f"tcp('{TWO}')")
    guest.send(f"udp('{ONE}', b'done')")
    node.kill()
    internet.names["cue.test"] = ONE
    wait_until(lambda: b"done" in internet.datagrams, "the guest has made its calls")
    node.start(env={"AENV_FAILPOINT": "egress-journalled"})
    assert guest.receive(5) == [ONE, "ok", "ok", REFUSED, "ok"]

    policy = {"allowOut": ["two.test"], "denyOut": [ALL_TRAFFIC]}
    unanswered(node, lambda: node.request("PUT", guest.path, policy))
    reconfigure(node, CONFIG)
    guest.expect({"held[1].recv(1)": RESET, f"tcp('{ONE}')": REFUSED, "http('two.test')": TWO})


def test_an_operator_opens_ranges_and_names_a_resolver_on_loopback(node):
    guest = Guest()
    opened = f"[network.egress]\nresolvers = ['127.0.0.1:{STUB_PORT}']\nallowed_cidrs = "
    reconfigure(node, opened + "['10.0.0.0/8', '203.0.113.0/24']")
    guest.expect(
        {
            "tcp('private.test')": "ok",
            "ask('one.test', by_tcp=True)": ONE,
            f"tcp('{LINK_LOCAL}')": REFUSED,
            f"tcp('{NODE}')": REFUSED,
        }
    )
    reconfigure(node, opened + f"['{NODE}']\nalways_denied_cidrs = ['{TWO}']")
    guest.expect({f"tcp('{NODE}')": "ok", f"tcp('{PRIVATE}')": "ok", f"tcp('{TWO}')": REFUSED})
    guest.sandbox.update_network({"allow_internet_access": False})
    guest.expect({f"tcp('{NODE}')": REFUSED, "ask('one.test')": "code 5"})
    guest.sandbox.update_network({})
    reconfigure(node, f"[network.egress]\nalways_denied_cidrs = ['{ALL_TRAFFIC}']")
    guest.expect({f"tcp('{ONE}')": REFUSED, "ask('one.test', by_tcp=True)": "code 5"})


def test_bad_policies_are_refused_by_name_and_the_largest_is_enforced(node):
    guest = Guest()
    for network, named in [
        ({"allowOut": ["one.test"]}, "0.0.0.0/0"),
        ({"denyOut": ["one.test"]}, "denyOut"),
        ({"allowOut": ["1.2.3.4/33"]}, "1.2.3.4/33"),
        ({"allowOut": ["1.2.3.256"], "denyOut": [ALL_TRAFFIC]}, "1.2.3.256"),
        ({"allowOut": ["a.*.test"], "denyOut": [ALL_TRAFFIC]}, "a.*.test"),
        ({"allowOut": ["a." * 200 + "test"], "denyOut": [ALL_TRAFFIC]}, "allowOut"),
        ({"allowOut": ["2001:db8::/32"]}, "IPv6"),
        ({"allowOut": [PRIVATE]}, "always_denied_cidrs"),
        ({"allowOut": [NODE]}, "allowed_cidrs"),
        ({"denyOut": [f"{ONE} }}; flush ruleset"]}, "denyOut"),
        ({"denyOut": ONE}, "list of strings"),
        ({"denyOut": [ONE] * 1001}, "1000"),
        ({"dnsServers": ["one.test"]}, "dnsServers"),
        ({"rules": {"one.test": []}}, "rules"),
        ({"egressProxy": {"address": "one.test:1080", "password": "hunter2"}}, "egressProxy"),
        ({"allowIn": []}, "allowIn"),
    ]:
        create = {"templateID": "base", "network": network}
        for reply in (
            node.request("PUT", guest.path, network),
            node.request("POST", "/sandboxes", create),
        ):
            assert reply.status == 400 and named in reply.json()["message"], (network, reply)
            assert b"hunter2" not in reply.body
    assert node.request("PUT", guest.path, {"allow_internet_access": "no"}).status == 400
    assert node.request("PUT", f"/sandboxes/{'0' * 32}/network", {}).status == 404

    scattered = [f"198.18.{n // 100}.{n % 100 * 2}" for n in range(999)]
    guest.sandbox.update_network({"deny_out": [*scattered, TWO]})
    guest.expect({f"tcp('{ONE}')": "ok", f"tcp('{TWO}')": REFUSED})


def test_racing_updates_open_no_gap_and_end_with_the_journals_last(node, internet):
    guest = Guest(network=only(ONE))
    guest.send(f"hammer('{ONE}', '{TWO}', until='{RESOLVER}')")
    wait_until(lambda: internet.datagrams, "the guest is sending")
    policies = [{"allowOut": [ONE, f"192.0.2.{n}"], "denyOut": [ALL_TRAFFIC]} for n in range(60)]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda policy: node.request("PUT", guest.path, policy), policies)
        assert {reply.status for reply in replies} == {204}

    events = node.request("GET", f"/sandboxes/{guest.sandbox.sandbox_id}/events").json()
    last = [event for event in events if "egress" in event][-1]["egress"]["allow"][1]
    namespace = f"--net=/proc/{node.vm_pid(guest.sandbox.sandbox_id)}/ns/net"
    assert f"{last}," in run("nsenter", namespace, "nft", "list", "ruleset")
    guest.sandbox.update_network(only(ONE, RESOLVER))
    assert guest.receive(1) == [str({("ok", PROHIBITED)})]


@pytest.mark.full
@pytest.mark.usefixtures("without_pools")
def test_a_restored_guest_sends_nothing_before_it_is_initialised(node, internet):
    guest = Guest()
    # The clock is set together with the identity and the entropy.
    guest.run("date --set 2001-06-01")
    guest.send(f"tell_the_year('{ONE}')")
    wait_until(lambda: b"2001" in internet.datagrams, "the guest is sending")
    guest.sandbox.pause()
    wait_until(lambda: not node.addresses(), "its link is gone")
    internet.forget()
    guest.sandbox.connect()
    wait_until(lambda: len(internet.datagrams) > 50, "it is sending again")
    # It may have been stopped between reading the clock and sending.
    assert b"2001" not in internet.datagrams[1:]


def test_egress_by_domain_needs_no_node_and_a_replaced_front_follows_later_policies(node):
    guest = Guest(network=only(ONE, "two.test"))
    guest.expect({f"hold(1, '{ONE}')": "ok", "hold(2, 'two.test', 80)": "ok"})
    node.kill()
    guest.expect({"echo(held[2])": "ok", "http('two.test')": TWO})
    os.kill(server := node.front_pid("server"), signal.SIGKILL)
    wait_until(lambda: node.front_pid("server") not in (server, None), "it has another server")
    assert node.request("GET", "/health").status == 503
    guest.expect({"held[2].recv(1)": RESET, "hold(2, 'two.test', 80)": "ok"})
    node.start()

    node.take_over(env={"AENV_SANDBOX_PROXY_DOMAINS": "another.test"})
    node.wait_healthy()
    guest.expect({"echo(held[1])": "ok", "echo(held[2])": "ok", "http('two.test')": TWO})
    guest.sandbox.update_network(only(ONE))
    guest.expect({"held[2].recv(1)": RESET})
    guest.sandbox.update_network(only(ONE, "two.test"))

    node.restart()
    guest.sandbox.connect()
    guest.expect({f"tcp('{ONE}')": "ok", f"tcp('{TWO}')": REFUSED, "http('two.test')": TWO})


@pytest.mark.full
def test_the_hosts_own_rules_are_left_alone_and_a_flush_is_repaired(node):
    chain = "add chain inet other forward { type filter hook forward priority 0; policy drop; }"
    run("nft", f"add table inet other; {chain}")
    before = run("nft", "list table inet other")
    # The probe is turned back before it leaves the node's host.
    run("ip", "route", "replace", "192.0.2.99", "via", ROUTER)
    reconfigure(node, CONFIG)
    guest = Guest()
    assert run("nft", "list table inet other") == before
    assert "nft insert rule inet other forward" in node.log()

    run("nft", "flush ruleset")
    wait_until(lambda: "is loaded again" in node.log(), "the table is back")
    guest.expect({f"tcp('{ONE}')": "ok", f"tcp('{NODE}')": REFUSED})


@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_a_docker_that_starts_after_the_node_lets_guests_out(node, iptables):
    guest = Guest()
    try:
        for change in ("-N DOCKER-USER", "-A FORWARD -j DOCKER-USER", "-P FORWARD DROP"):
            run(iptables, *change.split())
        wait_until(lambda: run(iptables, "-S", "DOCKER-USER").count("aenv+") == 2, "it has rules")
        guest.expect({f"tcp('{ONE}')": "ok", f"tcp('{NODE}')": REFUSED})
    finally:
        for change in ("-P FORWARD ACCEPT", "-F", "-X"):
            run(iptables, *change.split())


def test_doctor_exercises_the_host_beside_a_running_node_and_leaves_no_process(node):
    guest, before = Guest(), node.processes() - set(node.vmms())
    findings = json.loads(node.cli("doctor", "--exercise", "--url", f"http://{ONE}/").stdout)
    steps = {it["check"]: it["verdict"] for it in findings if it["detail"].endswith(" ms")}
    names = ["boot", "create", "command", "fetch", "fork", "pause", "resume", "crash", "stop"]
    assert steps == dict.fromkeys(names, "ok"), findings
    assert not (node.home / "exercise").exists()
    wait_until(lambda: node.processes() - set(node.vmms()) <= before, "its processes have ended")
    guest.expect({f"tcp('{ONE}')": "ok"})


def test_a_flush_of_the_hosts_tables_opens_none_of_its_addresses(node, internet):
    guest, late = Guest(), "203.0.113.9"
    run("ip", "address", "add", late, "dev", LINK)
    try:
        # The guest goes on by itself, since a node that is held still can repair nothing.
        calls = [f"tcp('{NODE}')", f"tcp('{late}')", f"udp('{ONE}', b'done')"]
        guest.send("wait_for_name('flushed.test')", *calls)
        node.process.send_signal(signal.SIGSTOP)
        run("nft", "flush ruleset")
        internet.names["flushed.test"] = ONE
        wait_until(lambda: b"done" in internet.datagrams, "the guest has made its calls")
    finally:
        node.process.send_signal(signal.SIGCONT)
        run("ip", "address", "delete", f"{late}/32", "dev", LINK)
    assert guest.receive(4) == [ONE, REFUSED, REFUSED, "ok"]

    guest.send("wait_for_name('dead.test')", f"tcp('{NODE}')", f"udp('{ONE}', b'again')")
    node.kill()
    nat = "add chain ip t c { type nat hook postrouting priority 0; }; add rule ip t c masquerade"
    run("nft", f"flush ruleset; add table ip t; {nat}")
    internet.names["dead.test"] = ONE
    wait_until(lambda: b"again" in internet.datagrams, "the guest has made its calls")
    run("nft", "delete table ip t")
    node.start()
    assert guest.receive(3) == [ONE, REFUSED, "ok"]


def test_one_guest_takes_only_its_share_of_the_hosts_connection_table(node):
    most = 16
    reconfigure(node, f"{CONFIG}max_connections = {most}")
    greedy, hasty = Guest(), Guest()
    greedy.expect({f"crowd('{ONE}', 99, close=False)": str(most)})
    hasty.send(f"crowd('{TWO}', 999, close=True)")
    # It earns a few more while it runs.
    assert most <= int(*hasty.receive(1)) < 999

    # Time alone gives it no more, and a connection that waits goes through once there is room.
    greedy.expect({f"crowd('{TWO}', 1, close=False)": "0", f"echo(held['{ONE}', 0])": "ok"})
    greedy.expect({"held.clear()": "None", f"tcp('{ONE}')": "ok"})


@pytest.mark.full
def test_two_nodes_share_a_range_and_an_address_is_reused_without_its_connections(node, new_node):
    # The test counts addresses, and a pool would hold some.
    tiny = NO_POOLS + CONFIG + "[network.internal]\nveth_cidr = '192.0.2.0/31'"
    reconfigure(node, tiny)
    first = Guest()
    other = new_node(config=tiny)
    wait_until(lambda: not other.addresses(), "only the sandbox has a link")
    second = Guest()
    addresses = node.addresses() | other.addresses()
    assert addresses == {"192.0.2.0", "192.0.2.1"}
    near = {f"tcp('{address}')": REFUSED for address in [*addresses, NODE]}
    for guest in (first, second):
        guest.expect({f"hold(1, '{ONE}')": "ok", **near})
    reply = other.request("POST", "/sandboxes", {"templateID": "base"})
    assert reply.status == 500 and b"veth_cidr" in reply.body, reply

    second.sandbox.pause()
    wait_until(lambda: not other.addresses(), "its address is free")
    second.sandbox.connect()
    second.expect({"echo(held[1])": RESET, f"tcp('{ONE}')": "ok"})
    first.expect({"echo(held[1])": "ok"})
    other.delete_everything()


@pytest.mark.full
@pytest.mark.usefixtures("without_pools")
def test_a_host_that_cannot_forward_says_so_and_lets_nothing_out(node):
    guest = Guest()
    node.kill()
    # This is the test's own mount namespace. Containers are often started so.
    run("mount", "--bind", "-o", "ro", "/proc/sys/net", "/proc/sys/net")
    try:
        node.start()
        assert "sandboxes have no way out: cannot turn on forwarding" in node.log()
        Sandbox.create()
        assert node.addresses() == set()
    finally:
        node.kill()
        run("umount", "--lazy", "/proc/sys/net")
    node.start()
    guest.expect({"tcp('one.test')": "ok"})
