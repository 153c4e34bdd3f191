"""Clones begin alike and share nothing afterwards."""

import time

from e2b import Sandbox

from harness import wait_until

DROP_CACHES = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null"


def fork(parent, count):
    children = parent.fork(count=count, timeout=900)
    assert [type(child) for child in children] == [Sandbox] * count, children
    return children


def test_forks_never_see_each_others_writes(sandbox):
    def write(owner, name):
        owner.commands.run(f"""
            yes {name} | head -c 1M | dd of=shared conv=notrunc status=none
            echo {name} >/dev/shm/shared; touch only-{name}; {DROP_CACHES}
        """)

    def assert_sees_only(owner, name):
        seen = owner.commands.run(f"""
            {DROP_CACHES}; head -n -1 shared | uniq; cat /dev/shm/shared; echo only-*
            md5sum --quiet --check inherited.md5
        """)
        assert seen.stdout.split() == [name, name, f"only-{name}"]

    sandbox.commands.run(f"""
        head -c 1M /dev/zero >shared; head -c 4M /dev/urandom >inherited
        md5sum inherited >inherited.md5; {DROP_CACHES}
    """)
    children = dict(zip("abc", fork(sandbox, 3), strict=True))
    family = {"parent": sandbox, **children}
    for name, member in family.items():
        write(member, name)
    for name, member in family.items():
        assert_sees_only(member, name)

    sandbox.kill()
    for name, child in children.items():
        assert_sees_only(child, name)
        child.pause()
        child.connect()
        assert_sees_only(child, name)


def test_memory_that_one_clone_frees_stays_whole_in_its_sibling(sandbox):
    sandbox.commands.run("head -c 32M /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >sum")
    freeing, keeping = fork(sandbox, 2)
    freeing.commands.run("rm /dev/shm/data; head -c 32M /dev/zero >/dev/shm/data")
    for holder in (keeping, sandbox):
        assert holder.commands.run("md5sum --check sum").stdout == "/dev/shm/data: OK\n"


def test_a_grandchild_outlives_its_ancestors_with_what_each_wrote(sandbox):
    current = sandbox
    for generation in range(3):
        current.commands.run(f"echo {generation} | tee -a line /dev/shm/{generation}; sync")
        (child,) = fork(current, 1)
        current.kill()
        current = child
    lines = current.commands.run(f"{DROP_CACHES}; cat line /dev/shm/*").stdout
    assert lines.split() == ["0", "1", "2"] * 2


def test_each_clone_has_its_own_identity_randomness_and_the_hosts_time(node, sandbox):
    sandbox.commands.run("head -c 16 /dev/urandom >/dev/null")
    snapshot, saved = sandbox.create_snapshot().snapshot_id, time.time()
    wait_until(lambda: time.time() > saved + 4, "the snapshot's clock is well behind")
    clones = [*fork(sandbox, 3), Sandbox.create(snapshot), Sandbox.create(snapshot), sandbox]

    draws = set()
    for clone in clones:
        before = time.time()
        probe = "echo $E2B_SANDBOX_ID $EPOCHREALTIME; head -c 16 /dev/urandom | base64"
        name, clock, draw = clone.commands.run(probe).stdout.split()
        assert name == clone.sandbox_id
        assert before - 3 < float(clock) < time.time() + 1
        draws.add(draw)
    assert len(draws) == len(clones)

    ids = [clone.sandbox_id for clone in clones]
    tokens = {id: node.request("GET", f"/sandboxes/{id}").json()["envdAccessToken"] for id in ids}
    for target in ids:
        for owner, token in tokens.items():
            headers = {
                "E2b-Sandbox-Id": target,
                "E2b-Sandbox-Port": "49983",
                "X-Access-Token": token,
            }
            reply = node.request("POST", "/process.Process/List", {}, headers=headers)
            assert reply.status == (200 if owner == target else 401)


def test_a_fork_leaves_the_parents_deadline_and_stream_alone(sandbox):
    deadline = sandbox.get_info().end_at
    reader = sandbox.commands.run("head -n 1", background=True, stdin=True)
    fork(sandbox, 1)
    reader.send_stdin("after\n")
    assert reader.wait().stdout == "after\n"
    assert sandbox.get_info().end_at == deadline
