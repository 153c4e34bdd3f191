"""OCI images become sandboxes, and share their layers."""

import json
import os
import pty
import stat
import subprocess
from contextlib import suppress

import pytest
from e2b import CommandExitException, Sandbox

from harness import aenv_binary, wait_until
from harness.failpoints import unanswered
from harness.images import MIB, detail, noise, output, pull, start_cold, tree
from harness.registry import Registry, build_layout


def made_by_umoci(directory, busybox):
    """Two layers, of which the second deletes, links and adds odd files."""
    image, bundle = f"{directory}/layout:app", directory / "bundle"

    def umoci(*args):
        subprocess.run(["umoci", *map(str, args)], check=True)

    umoci("init", "--layout", directory / "layout")
    umoci("new", "--image", image)
    umoci("unpack", "--image", image, bundle)
    root = bundle / "rootfs"
    subprocess.run(["cp", "-a", f"{busybox}/.", root], check=True)
    tree(root, {"old/gone": "", "old/kept": "kept"})
    root.chmod(0o755)
    umoci("repack", "--refresh-bundle", "--image", image, bundle)
    (root / "old/gone").unlink()
    tree(root, {"app/tool": "#!/bin/sh\necho tool\n"})
    os.chown(root / "app", 1234, 70000)
    (root / "app/tool").chmod(0o4755)
    os.link(root / "app/tool", root / "app/twin")
    os.mknod(root / "app/null", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    umoci("repack", "--image", image, bundle)
    settings = "user=1234:70000 workingdir=/app env=PATH=/app:/bin env=A=image env=B=image"
    settings += " exposedports=80/tcp volume=/data label=team=rl"
    umoci("config", "--image", image, *(f"--config.{it}" for it in settings.split()))
    return directory / "layout"


def test_image_boots_with_its_settings_and_its_drives_travel(node, busybox, registry, tmp_path):
    data = tree(tmp_path / "data", {"set/a": "from the drive", "other": ""})
    data = registry.push(build_layout(tmp_path / "drive", [data]), "data:1")
    drives = [
        {"driveID": "set", "source": {"image": data}, "subPath": "set"},
        {"driveID": "w", "source": {"image": data}, "mountPath": "/work", "readOnly": False},
    ]
    with Registry(tmp_path / "private", login=True) as private:
        image = private.push(made_by_umoci(tmp_path, busybox), "team/app:v1", tag="app")
        refused = node.request("POST", "/sandboxes-cold", {"image": image})
        assert (refused.status, private.host in refused.json()["message"]) == (400, True)
        private.write_docker_config(node.directory / "docker")
        options = {"diskSizeMB": 3072, "envVars": {"B": "mine"}, "attachedDrives": drives}
        sandbox = start_cold(node, image, **options)

    agent = {"Host": sandbox.get_host(49983)}
    assert node.request("GET", "/envs", headers=agent).status == 401, "it is secure by default"
    identity = "id -u; id -g; pwd; echo $A $B; tool; ls /old"
    expected = ["1234", "70000", "/app", "image mine", "tool", "kept"]
    assert output(sandbox, identity).splitlines() == expected
    odd = output(sandbox, "stat -c '%a %h' twin; stat -c '%F %t:%T' null; stat -c %u:%g .")
    assert odd.splitlines() == ["4755 2", "character special file 1:3", "1234:70000"]
    assert 2900 < int(output(sandbox, "df -m /").split()[-5]) <= 3072
    with pytest.raises(CommandExitException, match="Read-only"):
        output(sandbox, "touch /mnt/set/b", user="root")

    output(sandbox, "echo written > /work/note", user="root")
    sandbox.pause()
    sandbox.connect()
    (fork,) = sandbox.fork(timeout=900)
    snapshot = sandbox.create_snapshot().snapshot_id
    for copy in (sandbox, fork, Sandbox.create(snapshot)):
        output(copy, "sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
        assert output(copy, "cat /work/note /mnt/set/a") == "written\nfrom the drive"
        assert output(copy, identity).splitlines() == expected
    recorded = detail(node, snapshot)
    assert recorded["image"].startswith(image.removesuffix(":v1"))
    fields = [recorded[name] for name in ("user", "workdir", "ports", "volumes", "labels")]
    assert fields == ["1234:70000", "/app", ["80/tcp"], ["/data"], {"team": "rl"}]
    assert [drive["mountPath"] for drive in recorded["attachedDrives"]] == ["/mnt/set", "/work"]


def test_push_publishes_no_variable_of_a_sandbox(new_node, busybox, registry, tmp_path):
    def pushed(node, snapshot):
        node.cli("push", snapshot, image := f"{registry.host}/published:1")
        return registry.config(image)["Env"]

    config = f'[backend.posix_fs]\nsnapshot_store = "{tmp_path / "store"}"\n'
    first, second = new_node(config=config), new_node(config=config)
    layout = build_layout(tmp_path / "layout", [busybox], env={"A": "image", "B": "image"})
    given = {"B": "secret", "TOKEN": "secret"}
    source = start_cold(first, registry.push(layout, "variables:1"), envVars=given)
    own = registry.config("variables:1")["Env"]
    source.create_snapshot(name="taken")
    assert sorted(pushed(first, "taken")) == sorted(pushed(second, "taken")) == sorted(own)

    tree(tmp_path / "context", {"Dockerfile": "FROM taken\nENV C=build\n"})
    second.cli("build", str(tmp_path / "context"), "--name", "built", "--memory", "256")
    second.use()
    child = Sandbox.create("built", timeout=900, envs={"C": "secret"})
    assert output(child, "echo $A $B $C $TOKEN") == "image secret secret secret"
    for snapshot in ("built", child.create_snapshot().snapshot_id):
        assert sorted(pushed(second, snapshot)) == sorted([*own, "C=build"])


def test_bad_cold_request_is_refused_by_name(node, registry):
    image = f"{registry.host}/nothing:here"
    drive = {"driveID": "d", "source": {"image": image}}
    for options, named in [
        ({}, "nothing"),
        ({"image": "UPPER case"}, "UPPER case"),
        ({"image": "upload:00"}, "send it again"),
        ({"diskSizeMB": 1500}, "multiple of 1024"),
        ({"network": {"allowPublicTraffic": False}, "secure": False}, "secure"),
        ({"memoryMB": 64}, "memoryMB"),
        ({"extraBootArgs": "quiet"}, "extraBootArgs"),
        ({"attachedDrives": [{**drive, "mountPath": "/proc/x"}]}, "/proc"),
        ({"attachedDrives": [{**drive, "colour": "red"}]}, "colour"),
        ({"attachedDrives": [drive] * 9}, "at most 8"),
    ]:
        reply = node.request("POST", "/sandboxes-cold", {"image": image, **options})
        assert (reply.status, named in reply.json()["message"]) == (400, True), reply
    garbage = node.request("POST", "/aenv/images/import", b"not an archive" * 100)
    assert json.loads(garbage.body.splitlines()[-1])["error"]["code"] == 400


def on_a_terminal(node, *args):
    """Runs `aenv` with a terminal as standard error. Returns its output, and what that showed."""
    ours, theirs = pty.openpty()
    env = {**os.environ, **node.client_env(), "TERM": "xterm"}
    command = [aenv_binary(), *args]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                shown += piece
        printed = process.stdout.read().decode()
    assert process.returncode == 0, shown
    return printed, shown.decode()


def test_cli_takes_a_layout_and_a_saved_archive(node, busybox, tmp_path):
    layers = [busybox, tree(tmp_path / "top", {"which": "local"})]
    layout = build_layout(tmp_path / "layout", layers, tag="v1")
    printed, shown = on_a_terminal(
        node, "start", "--cold", "-d", "--mem", "256", f"oci:{layout}:v1"
    )
    assert "sending" in shown and "===]" in shown
    assert node.cli("exec", printed.strip(), "cat", "/which").stdout == "local"

    saved = tmp_path / "saved.tar"
    ends = [f"oci:{layout}:v1", f"docker-archive:{saved}:saved:v1"]
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *ends], check=True)
    commands = [
        "--start-cmd",
        "httpd -f -p 8080 -h /",
        "--ready-cmd",
        "wget -O- localhost:8080/which",
    ]
    node.cli("pull", str(saved), "--name", "saved", "--memory", "256", *commands)
    assert output(Sandbox.create("saved"), "wget -qO- localhost:8080/which") == "local"
    uses = {row["kind"]: row for row in json.loads(node.cli("df").stdout)}
    assert (uses["templates"]["count"], uses["running sandboxes"]["count"]) == (2, 2)
    assert uses["templates"]["bytes"] >= node.disk_use("layers") * 0.8
    node.cli("template", "delete", "saved")

    missing = node.cli("start", "--cold", f"oci:{tmp_path}", check=False)
    assert (missing.returncode, "not an OCI layout" in missing.stderr) == (1, True)


def twenty_images(registry, busybox, directory, base_mib):
    """Their names, and the size of the base with all their own layers."""
    noise(directory / "base", base_mib, MIB)
    names = []
    for index in range(1, 21):
        noise(directory / str(index), 1, MIB, seed=index)
        layers = [busybox, directory / "base", directory / str(index)]
        names.append(registry.push(build_layout(directory / "layout", layers), f"twenty:{index}"))
    return names, (busybox / "bin/busybox").stat().st_size + (base_mib + 20) * MIB


def test_twenty_images_store_and_fetch_their_base_once(node, registry, busybox, tmp_path):
    names, size = twenty_images(registry, busybox, tmp_path, 4)
    before = node.disk_use("images")
    registry.reset()
    assert all("image" in pull(node, name) for name in names)
    assert size * 0.9 < node.disk_use("images") - before <= size * 1.1
    assert registry.blob_bytes() <= size * 1.1


@pytest.mark.full
def test_twenty_templates_share_their_base(new_node, registry, busybox, tmp_path):
    names, size = twenty_images(registry, busybox, tmp_path, 100)
    node = new_node()
    parts = ("images", "layers", "snapshot-store")
    before, others = node.disk_use(*parts), node.layers()
    for index, name in enumerate(names):
        node.cli("pull", name, "--name", f"t{index}", "--memory", "128")
    wait_until(lambda: all(detail(node, f"t{n}")["committed"] for n in range(20)), "all are in")
    saved = [node.home / "layers" / name for name in node.layers() - others if ".disk" not in name]
    saved += node.home.glob("run/kernels/*.128.*/*.disk254")
    memory = sum(path.stat().st_blocks * 512 for path in saved)
    disks = node.disk_use(*parts) - before - memory
    print(f"images {size // MIB} MiB, disks {disks // MIB} MiB, memory {memory // MIB} MiB")
    assert disks <= size * 1.1


def test_kill_during_a_pull_leaves_nothing_and_unused_layers_stay_within_capacity(
    new_node, registry, busybox, tmp_path
):
    node = new_node(config="[image.cache]\ncapacity_gb = 0.01")
    noise(tmp_path / "noise", 64, MIB)
    image = registry.push(build_layout(tmp_path / "layout", [busybox, tmp_path / "noise"]), "cut:1")
    registry.reset()
    env = {**os.environ, **node.client_env()}
    with subprocess.Popen([aenv_binary(), "start", "--cold", "-d", image], env=env) as client:
        wait_until(lambda: registry.blob_bytes() > 8 * MIB, "the pull is under way")
        node.vanish()
    assert client.returncode == 1
    node.start(env={"AENV_FAILPOINT": "incoming-placed"})
    assert node.disk_use("images") < 4 * MIB, "only the first layer was complete"
    unanswered(node, lambda: node.cli("start", "--cold", "-d", image, check=False))
    assert node.layers() > node.base_layers
    node.start()
    assert node.sandboxes() == []
    node.assert_no_leaks()
    wait_until(lambda: node.disk_use("images") <= 0.01 * 1024 * MIB, "the cache is trimmed")


@pytest.mark.full
def test_empty_image_boots_and_a_missing_sub_path_is_the_clients_error(node, registry, tmp_path):
    image = registry.push(
        build_layout(tmp_path / "layout", [tree(tmp_path / "a", {"a": ""})]), "a:1"
    )
    sandbox = start_cold(node, image)
    sandbox.files.write("/made", "here")
    assert sandbox.files.read("/made") == "here"
    drives = [{"driveID": "d", "source": {"image": image}, "subPath": "missing"}]
    reply = node.request("POST", "/sandboxes-cold", {"image": image, "attachedDrives": drives})
    assert (reply.status, "no directory" in reply.json()["message"]) == (400, True), reply
