"""Building templates: with E2B's SDKs and CLI, and with `aenv`."""

import io
import json
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from e2b import Sandbox, Template, wait_for_file, wait_for_port
from e2b.exceptions import BuildException, TemplateException

from harness import npm_program, standins, wait_until
from harness.images import output, tree
from harness.registry import PASSWORD, USERNAME, Registry, build_layout

MEMORY = 256


@pytest.fixture
def node(builder):
    return builder


@pytest.fixture(scope="module")
def image(tmp_path_factory, registry, busybox):
    """An image with no bash, tar or adduser, and a working directory and user of its own."""
    directory = tmp_path_factory.mktemp("image")
    root = shutil.copytree(busybox, directory / "root", symlinks=True)
    for tool in ("tar", "adduser", "addgroup"):
        (root / "bin" / tool).unlink(missing_ok=True)
    env = {"PATH": "/bin", "FROM_IMAGE": "yes"}
    registry.push(build_layout(directory / "oci", [root], env=env, workdir="/srv"), "tools/small:1")
    return "tools/small:1"


def build(template, name, **options):
    """Returns the build, and the lines of its log."""
    lines = []
    info = Template.build(
        template, name, memory_mb=MEMORY, on_build_logs=lambda e: lines.append(e.message), **options
    )
    return info, lines


def request(node, name, **body):
    """Asks for a build, and returns the routes that start it and that give its status."""
    reply = node.request("POST", "/v3/templates", {"name": name, "memoryMB": MEMORY, **body})
    assert reply.status == 202, reply
    path = "/templates/{templateID}/builds/{buildID}".format(**reply.json())
    return f"/v2{path}", f"{path}/status"


def ended(node, status):
    def final():
        answer = node.request("GET", status).json()
        return answer if answer["status"] in ("ready", "error") else None

    return wait_until(final, "the build has ended", 600)


def test_every_kind_of_step_builds_and_is_cached_and_tags_follow_builds(node, image, tmp_path):
    odd = "src/it's $(odd) & long.txt"
    tree(tmp_path, {"src/run.sh": "#!/bin/sh\necho ran\n", odd: "odd", "src/a/b": "b", "one": "1"})
    (tmp_path / "src/run.sh").chmod(0o755)
    (tmp_path / "src/link").symlink_to("a/b")

    def template(last):
        return (
            Template(file_context_path=tmp_path)
            .from_image(image)
            .run_cmd("(id -un; pwd) > first && touch /code/x /usr/local/x && (sleep 99 >&- 2>&- &)")
            .set_envs({"GREETING": "hi $FROM_IMAGE $(id) 'x\"", "PATH": "/app/src:$PATH"})
            .set_user("app")
            .set_workdir("/app")
            .copy("src", "src")
            .copy("one", "/etc/renamed", user="root", mode=0o600, gzip=False)
            .run_cmd(last)
            .set_start_cmd(
                'cat /proc/sys/kernel/random/uuid > started; (echo "$GREETING"; run.sh) > seen; '
                "httpd -f -p 8080",
                wait_for_port(8080),
            )
        )

    first, log = build(template("echo out; echo err >&2"), "app:v1", tags=["default"])
    assert {"out", "err"} <= set(log) and not any("CACHED" in line for line in log)
    sandbox = Sandbox.create(first.template_id)
    assert output(sandbox, "id -un; pwd; cat /home/user/first").split() == [
        *("app", "/app", "user", "/home/user")
    ]
    assert output(sandbox, "cat seen") == "hi yes $(id) 'x\"\nran"
    assert output(sandbox, 'echo "[$GREETING] $FROM_IMAGE"') == "[] yes"
    assert output(sandbox, "stat -c '%U %a %N' src/a/b src/link /etc/renamed").splitlines() == [
        "app 644 src/a/b",
        "app 777 'src/link' -> 'a/b'",
        "root 600 /etc/renamed",
    ]
    assert sandbox.files.read(f"/app/{odd}") == "odd"
    assert output(sandbox, "wget -qO- 127.0.0.1:8080/src/a/b; pidof sleep; true") == "b"
    assert f"BUILD_ID={first.build_id}" in sandbox.files.read("/.e2b")
    started = sandbox.files.read("/app/started")

    node.restart()
    with pytest.raises(BuildException, match=r"failed to run command 'exit 3'.*exit status 3"):
        build(template("exit 3"), "app:v2")
    failed, built = Template.list_builds("app").next_items()
    assert (built.build_id, built.tags, failed.tags) == (first.build_id, ["default", "v1"], [])
    status = node.request("GET", f"/templates/app/builds/{failed.build_id}/status").json()
    assert status["reason"]["step"] == "7"
    assert sum("CACHED" in entry["message"] for entry in status["logEntries"]) == 5
    assert "exit 3" not in node.cli("journal", "show").stdout

    assert Template.assign_tags("app:v1", ["Stable"]).build_id == first.build_id
    Template.remove_tags("app", "v1")
    assert [tag.tag for tag in Template.get_tags("app")] == ["default", "stable", "v2"]
    for refused in (
        lambda: Template.remove_tags("app", "default"),
        lambda: Template.assign_tags("app", ":x"),
    ):
        with pytest.raises(TemplateException, match="400"):
            refused()
    for reference in ("aenv/app:stable", f"app:{first.build_id}", first.build_id):
        assert Sandbox.create(reference).files.read("/app/started") == started
    assert Template.get_info("app").default_build.build_id == first.build_id
    pages = Template.list(limit=1)
    assert [page[0].template_id for page in (pages.next_items(), pages.next_items())] == [
        "app",
        "base",
    ]
    assert Template.delete("app") and not Template.exists("app") and Template.exists("base")


def test_aenv_builds_a_dockerfile_as_docker_would(node, image, tmp_path):
    dockerfile = f"""\
ARG FROM={image}
from $FROM
ARG WHO=nobody
ENV GREETING="hello $WHO" \\
    # A comment in the middle.
    PRICE='$5'
COPY --chown=7:8 --chmod=640 *.txt lib ./data/
RUN <<END
id -un > who
echo "$WHO" >> who
END
USER 7:8
RUN ["sh", "-c", "id -g > /tmp/group"]
CMD ["httpd", "-f", "-p", "8080"]
"""
    files = {"a.txt": "a", "secret.txt": "", "lib/b": "b", ".dockerignore": "secret*\n"}
    context = tree(tmp_path / "My.App", files)
    (context / "Dockerfile").write_text(dockerfile, encoding="utf-8-sig", newline="\r\n")
    options = ["--build-arg", "WHO=you", "--probe", "8080", "--memory", str(MEMORY)]
    built = node.cli("build", str(context), *options)
    assert built.stdout.startswith("Created template my-app (build ") and "RUN" in built.stderr

    sandbox = Sandbox.create("my-app")
    assert output(sandbox, 'echo "$GREETING $PRICE [$WHO]"') == "hello you $5 []"
    assert output(sandbox, "cat who /tmp/group; id -u; pwd").split() == [
        "root",
        "you",
        "8",
        "7",
        "/srv",
    ]
    assert output(sandbox, "stat -c '%n %u:%g %a' data/*") == "data/a.txt 7:8 640\ndata/b 7:8 640"
    assert output(sandbox, "wget -qO- 127.0.0.1:8080/data/b; ls /code /.e2b; true") == "b"
    row, _ = json.loads(node.cli("templates", "ls").stdout)
    assert (row["aliases"], row["buildStatus"], row["memoryMB"]) == (["my-app"], "ready", MEMORY)
    assert node.cli("template", "watch", "my-app").stdout == "Build status: ready\n"
    assert node.cli("template", "rm", "my-app").stdout == "Deleted template my-app\n"

    missing = node.cli("build", str(context), "--image", "tools/none:1", check=False)
    assert (missing.returncode, "tools/none" in missing.stderr) == (1, True)


def test_javascript_sdk_and_e2b_cli_build_from_a_private_registry(node, busybox, tmp_path):
    def e2b(*args):
        command = [npm_program("node"), npm_program("e2b"), "template", *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done
        return done.stdout

    with Registry(tmp_path / "registry", login=True) as private:
        name = private.push(build_layout(tmp_path / "oci", [busybox]), "private/small:1")
        script = Path(__file__).with_name("template.js")
        arguments = [name, USERNAME, PASSWORD, tree(tmp_path / "js", {"files/a.txt": "from js"})]
        subprocess.run([npm_program("node"), script, *arguments], check=True)
    assert PASSWORD not in node.log() + node.cli("journal", "show").stdout

    e2b("publish", "from-js", "--yes")
    rows = json.loads(e2b("list", "--format", "json"))
    assert [row["public"] for row in rows if row["templateID"] == "from-js"] == [True]
    e2b("delete", "from-js", "--yes")
    assert not Template.exists("from-js")


def test_crash_fails_a_build_whose_plan_is_damaged_and_leaves_nothing(node, image):
    start, status = request(node, "crash")
    steps = [{"type": "RUN", "args": ["echo under way; sleep 900"]}]
    reply = node.request("POST", start, {"fromImage": image, "steps": steps})
    assert (reply.status, reply.headers["Content-Length"]) == (202, "0")
    assert node.request("GET", status).json()["status"] == "building"
    assert node.request("POST", start, {"fromImage": image}).status == 409

    def log(query=""):
        return [it["message"] for it in node.request("GET", status + query).json()["logEntries"]]

    wait_until(lambda: "under way" in log(), "the step runs", 600)
    assert node.vms() and not node.sandboxes() and not node.snapshots()
    node.kill()
    (plan,) = (node.home / "builds/plans").glob(uuid.UUID(status.split("/")[4]).hex)
    plan.write_bytes(plan.read_bytes()[:-1])
    node.start()
    assert "cannot be decrypted" in ended(node, status)["reason"]["message"]
    assert log(f"?logsOffset={len(log()) - 1}") == ["under way"]
    watched = node.cli("template", "watch", "crash", check=False)
    assert (watched.returncode, watched.stdout) == (1, "Build status: error\n")
    node.cli("template", "prune")
    node.assert_no_leaks()


def test_uploads_need_their_signature_and_bad_builds_are_refused(node, image):
    start, status = request(node, "refused")
    link = node.request("GET", "/templates/refused/files/abc")
    assert (link.status, link.json()["present"]) == (201, False)
    url = urlsplit(link.json()["url"])
    assert f"{url.scheme}://{url.netloc}" == node.url
    copy = {"type": "COPY", "args": ["a", "b"], "filesHash": "abc"}
    aws = {"type": "aws", "awsAccessKeyId": "id", "awsSecretAccessKey": "hush", "awsRegion": "r"}
    for body, words in [
        ({"steps": [copy]}, "have not been uploaded"),
        ({"steps": [{**copy, "filesHash": "../x"}]}, "step 1: a hash of files"),
        ({"steps": [{"type": "HEALTHCHECK"}]}, "HEALTHCHECK"),
        ({"steps": [{"type": "ENV", "args": ["A"]}]}, "followed by its value"),
        ({"steps": [{"type": "RUN", "args": ["true"]}] * 201}, "at most 200"),
        ({"fromTemplate": "base"}, "either"),
        ({"fromImageRegistry": aws}, "type aws"),
    ]:
        reply = node.request("POST", start, {"fromImage": image, **body})
        assert (reply.status, words in reply.json()["message"]) == (400, True), reply
        assert b"hush" not in reply.body
    for body in ({"name": "base"}, {"name": "a b"}, {"tags": ["a:b"]}, {"cpuCount": 0}, {"x": 1}):
        assert node.request("POST", "/v3/templates", {"name": "n", **body}).status == 400, body

    def put(path, query):
        return node.request("PUT", f"{path}?{query}", b"x", headers={"X-API-Key": None}).status

    assert put(url.path + "d", url.query) == put(url.path, url.query.replace("=1", "=2", 1)) == 401
    assert put(url.path, url.query) == 204
    assert node.request("GET", "/templates/refused/files/abc").json()["present"]

    node.request("POST", start, {"fromImage": "tools/none:1"})
    assert ended(node, status)["reason"]["step"] == "base"
    key = {"Idempotency-Key": str(uuid.uuid4())}
    one, two, other = (
        node.request("POST", "/v3/templates", {"name": n}, headers=key) for n in "aab"
    )
    assert (one.json(), other.status) == (two.json(), 409)
    assert Template.delete("a") and Template.delete("refused")


@pytest.mark.full
def test_template_from_a_template_starts_afresh_with_the_room_it_asked_for(node):
    count = "echo started >> starts; touch /run/lock/up"
    parent = Template().from_template("base").set_envs({"KEPT": "1"}).set_workdir("/code")
    build(parent.set_start_cmd(count, wait_for_file("/run/lock/up")), "parent")
    step = "sudo touch /by-root; date +%N > stamp; echo $KEPT > kept"
    child = Template().from_template("parent").run_cmd(step)
    build(child, "child", min_free_disk_mb=6000)
    sandbox = Sandbox.create("child")
    assert output(sandbox, "cat starts kept; echo $KEPT; ls /by-root").split() == [
        "started",
        "1",
        "/by-root",
    ]
    assert int(output(sandbox, "df -m --output=avail / | tail -1")) >= 6000
    stamps = [sandbox.files.read("/code/stamp")]
    for skip_cache in (False, True):
        build(child, "child", skip_cache=skip_cache)
        stamps.append(Sandbox.create("child").files.read("/code/stamp"))
    assert stamps[0] == stamps[1] != stamps[2]


@pytest.mark.full
def test_debian_image_gets_a_user_with_a_furnished_home_and_sudo(node, registry):
    registry.push(standins.layout("debian"), "debian:12")
    build(Template().from_image("debian:12").run_cmd("sudo touch /by-root"), "debian")
    owners = output(Sandbox.create("debian"), "stat -c %U:%G /by-root /home . .bashrc")
    assert owners.split() == ["root:root", "root:root", "user:user", "user:user"]


@pytest.mark.full
def test_e2b_cli_creates_a_template_from_a_dockerfile(node, image, tmp_path):
    tree(tmp_path, {"Dockerfile": f"FROM {image}\nCOPY a.txt /a.txt\n", "a.txt": "from the cli"})
    create = [npm_program("node"), npm_program("e2b"), "template", "create", "from-cli"]
    subprocess.run([*create, "--memory-mb", str(MEMORY)], cwd=tmp_path, check=True)
    assert output(Sandbox.create("from-cli"), "cat /a.txt") == "from the cli"


@pytest.mark.full
def test_image_without_a_shell_takes_files_and_runs_programs(node, registry, busybox, tmp_path):
    (tmp_path / "root").mkdir()
    shutil.copy(busybox / "bin/busybox", tmp_path / "root/httpd")
    name = registry.push(build_layout(tmp_path / "oci", [tmp_path / "root"]), "tools/bare:1")
    dockerfile = f'FROM {name}\nUSER web\nCOPY page /www/\nCMD ["/httpd", "-f", "-p", "8080"]\n'
    context = tree(tmp_path / "bare", {"Dockerfile": dockerfile, "page": "served"})
    node.cli("build", str(context), "--probe", "8080", "--memory", str(MEMORY))
    sandbox = Sandbox.create("bare")
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    assert node.request("GET", "/www/page", headers=route).body == b"served"


@pytest.mark.full
def test_builds_end_at_their_limits(new_node, registry, image):
    limits = (
        "waiting_timeout_secs = 3\nready_timeout_secs = 2\nmax_concurrent = 1\ncache_max_steps = 0"
    )
    resolver = f'[image.resolver]\nsearch_registries = ["{registry.host}"]'
    node = new_node(config=f"{resolver}\n[build]\n{limits}\n")

    def started(name, **body):
        start, status = request(node, name)
        assert node.request("POST", start, {"fromImage": image, **body}).status == 202
        return status

    def reason(status):
        return ended(node, status)["reason"]["message"]

    _, unstarted = request(node, "unstarted")
    never = started("never", readyCmd="echo not yet; false")
    dies = started("dies", startCmd="exit 4", readyCmd="sleep 900")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(__file__, "a")
    url = node.request("GET", "/templates/dies/files/cut").json()["url"].removeprefix(node.url)
    node.request("PUT", url, archive.getvalue()[:999])
    cut = started("cut", steps=[{"type": "COPY", "args": ["a", "b"], "filesHash": "cut"}])
    assert "was not started within 3 s" in reason(unstarted)
    assert "not ready within 2 s" in reason(never)
    assert "exit status 4" in reason(dies)
    assert "cannot read the uploaded files" in reason(cut)

    endless = {"steps": [{"type": "RUN", "args": ["sleep 900"]}]}
    started("deleted", **endless)
    wait_until(node.vms, "the build has a VM", 600)
    assert Template.delete("deleted")
    node.assert_no_leaks()
    node.config += "timeout_secs = 5\n"
    node.restart()
    assert "longer than 5 s" in reason(started("slow", **endless))
    node.assert_no_leaks()


@pytest.mark.full
def test_build_from_a_snapshot_has_its_unflushed_files_and_copy_spares_other_names(node, tmp_path):
    source = Sandbox.create(timeout=900)
    output(source, "echo old > one; ln one two")
    source.create_snapshot(name="unflushed")
    tree(tmp_path, {"new": "new"})
    template = Template(file_context_path=tmp_path).from_template("unflushed")
    build(template.copy("new", "/home/user/one"), "from-unflushed")
    assert output(Sandbox.create("from-unflushed"), "cat two one") == "old\nnew"
