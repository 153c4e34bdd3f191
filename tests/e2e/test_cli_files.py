"""`aenv upload` and `aenv download`."""

import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import aenv_binary
from harness.images import start_cold, tree
from harness.registry import build_layout


def test_files_and_directories_go_there_and_back(node, sandbox, tmp_path, monkeypatch):
    id = sandbox.sandbox_id
    monkeypatch.chdir(tmp_path)
    source = tree(tmp_path / "src", {"a": "one", "deep/er/b & ü?#%20": "two", "nothing": ""})
    (source / "empty").mkdir()
    (source / "large").write_bytes(random.Random(0).randbytes(3 << 20))

    def says(*args):
        return node.cli(args[0], id[:8], *args[1:]).stdout.strip()

    assert says("upload", "src", "/tmp") == f"Uploaded src to {id}:/tmp/src"
    assert says("upload", "src/.", "/tmp/src/copy") == f"Uploaded src/. to {id}:/tmp/src/copy"
    assert says("upload", "src/a", "new/") == f"Uploaded src/a to {id}:new/a"
    says("upload", "src/a", "mine", "--user", "root")
    assert sandbox.files.get_info("/root/mine", user="root").owner == "root"
    assert sandbox.files.read("/home/user/new/a") == "one"

    assert says("download", "/tmp/src/copy") == f"Downloaded {id}:/tmp/src/copy to ./copy"
    subprocess.run(["diff", "-r", "src", "copy"], check=True)
    assert says("download", "mine", "out/", "--user", "root").endswith(" to out/mine")
    assert (tmp_path / "out/mine").stat().st_mode == (source / "a").stat().st_mode

    tree(tmp_path / "copy", {"a": "changed", "own": "stays"})
    refused = node.cli("download", id, "/tmp/src/copy", check=False)
    assert "--force" in refused.stderr and (tmp_path / "copy/a").read_text() == "changed"
    says("download", "/tmp/src/copy", "--force")
    assert [(tmp_path / "copy" / name).read_text() for name in ("a", "own")] == ["one", "stays"]


def test_special_files_and_misplaced_directories_are_refused_before_anything_is_copied(
    node, sandbox, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path, {"piped/a": "", "plain/a": ""})
    os.mkfifo("piped/pipe")
    os.symlink(tmp_path / "plain", "d")
    sandbox.commands.run("cd /tmp; mkdir d p; touch {d,p}/new; mkfifo p/ipe")
    for args, words in [
        (("upload", "piped", "/tmp/"), "is a special file"),
        (("upload", "plain", "relative"), "absolute"),
        (("upload", "plain", "/tmp", "--user", "root"), "single files"),
        (("upload", "absent", "/tmp"), "cannot read absent"),
        (("upload", "plain/a", "a", "--user", "nobody-here"), "nobody-here"),
        (("upload", "plain", "/tmp/d/new"), "/tmp/d/new is no directory"),
        (("download", "/tmp/p"), "/tmp/p/ipe is a special file"),
        (("download", "/tmp/p", "plain"), "is a special file"),
        (("download", "/tmp/p/ipe"), "is a special file"),
        (("download", "/tmp/d", "--force"), "in the way"),
        (("download", "/tmp/absent"), "there is no /tmp/absent"),
    ]:
        result = node.cli(args[0], sandbox.sandbox_id, *args[1:], check=False)
        assert (result.returncode, words in result.stderr) == (1, True), result
    assert (sorted(os.listdir()), os.listdir("plain")) == (["d", "piped", "plain"], ["a"])
    assert not sandbox.files.exists("/tmp/piped")


def described(root):
    """Each name's mode, number of names, and contents or target."""
    listing = ["find", ".", "-printf", r"%p %M %n %l\n", "-type", "f", "-exec", "md5sum", "{}", "+"]
    return sorted(subprocess.check_output(listing, cwd=root).splitlines())


def test_modes_and_links_are_kept_in_an_image_with_no_programs(builder, registry, tmp_path):
    deep = "/".join(["long" * 20] * 3)
    source = tree(tmp_path / "src", {"run": "", "secret": "s", "sealed/a": "a", f"{deep}/b": "b"})
    (source / os.fsdecode(b"not\xffutf-8\n")).write_text("c")
    for name, mode in {"run": 0o775, "secret": 0o600, "sealed": 0o555, ".": 0o750}.items():
        (source / name).chmod(mode)
    for name, target in {"near": "./run", "far": "/etc", "broken": f"{deep}/c", "up": ".."}.items():
        (source / name).symlink_to(target)
    os.link(source / deep / "b", source / "twin")
    os.utime(source / "run", (1, 1))
    layout = build_layout(tmp_path / "layout", [tree(tmp_path / "image", {"a": ""})], user="7:8")
    sandbox = start_cold(builder, registry.push(layout, "no-programs:1"))

    # The second time, everything is there already.
    for _ in range(2):
        builder.cli("upload", sandbox.sandbox_id, str(source), "/new/")
        builder.cli("download", sandbox.sandbox_id, "/new/src", f"{tmp_path}/out/", "--force")
        assert described(tmp_path / "out/src") == described(source)
    assert os.listdir(tmp_path / "out") == ["src"]
    for name in ("/new", "/new/src", "/new/src/near", "/new/src/run"):
        found = sandbox.files.get_info(name)
        assert (found.owner, found.group, found.modified_time.year > 1970) == ("7", "8", True)

    # A link that is named itself is followed.
    builder.cli("upload", sandbox.sandbox_id, str(source / "near"), "/new")
    builder.cli("download", sandbox.sandbox_id, "/new/src/near", str(tmp_path))
    assert sandbox.files.get_info("/new/near").permissions == "-rwxrwxr-x"
    assert (tmp_path / "near").lstat().st_mode == (source / "run").stat().st_mode


def test_a_user_s_umask_applies_and_a_read_only_directory_is_downloaded_again(node, sandbox):
    sandbox.commands.run("mkdir -p /tmp/t/sealed; cd /tmp/t; >sealed/a; chmod 777 */a; chmod 555 *")
    with tempfile.TemporaryDirectory() as out:
        os.chown(out, 7, 7)
        program = shutil.copy(aenv_binary(), out)
        command = [program, "download", sandbox.sandbox_id, "/tmp/t", out, "--force"]
        env = {**node.client_env(), "HOME": out}
        for _ in range(2):
            subprocess.run(command, env=env, user=7, umask=0o027, check=True)
            modes = {it.name: it.stat().st_mode & 0o777 for it in Path(out, "t").rglob("*")}
            assert modes == {"sealed": 0o550, "a": 0o750}


@pytest.mark.full
def test_the_agent_of_the_release_is_sent_a_file_at_a_time(new_node, released, tmp_path):
    with released():
        node = new_node()
        sandbox = Sandbox.create(timeout=900)
    node.kill()
    node.start()
    source = tree(tmp_path / "src", {"a": "one", "deep/b": "two"})
    (source / "empty").mkdir()
    assert (
        "modes are not kept" in node.cli("upload", sandbox.sandbox_id, str(source), "/tmp").stderr
    )
    sandbox.commands.run("chmod 700 /tmp/src/a")
    (source / "a").chmod(0o700)
    node.cli("download", sandbox.sandbox_id, "/tmp/src", str(tmp_path / "copy"))
    assert described(tmp_path / "copy") == described(source)

    (source / "link").symlink_to("a")
    sandbox.commands.run("ln -s a /tmp/src/link")
    for verb, *paths in [("upload", source, "/tmp/no"), ("download", "/tmp/src", tmp_path / "no")]:
        refused = node.cli(verb, sandbox.sandbox_id, *map(str, paths), check=False)
        assert "build its template again" in refused.stderr
    assert not sandbox.files.exists("/tmp/no") and not (tmp_path / "no").exists()
