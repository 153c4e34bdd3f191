"""`aenv build` gives what Docker gives."""

import hashlib
import io
import json
import lzma
import os
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from e2b import Sandbox, Template

from harness import standins
from harness.images import output, tree
from harness.registry import build_layout

IN_2001 = 978_350_400


@pytest.fixture(scope="module", autouse=True)
def small_image(tmp_path_factory, registry, busybox):
    directory = tmp_path_factory.mktemp("dockerfiles")
    registry.push(build_layout(directory / "oci", [busybox], env={"PATH": "/bin"}), "small:1")


@pytest.fixture
def node(builder):
    return builder


@pytest.fixture
def build(node, tmp_path):
    def run(dockerfile, *flags, name="built", check=True):
        tree(tmp_path, {"Dockerfile": dockerfile})
        return node.cli("build", str(tmp_path), "-t", name, "--memory", "256", *flags, check=check)

    return run


@pytest.fixture
def site(tmp_path_factory):
    """A directory, and the URL at which it is served."""
    directory = tmp_path_factory.mktemp("site")
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def lines(sandbox, command):
    return output(sandbox, command).splitlines()


def archive(mode="w"):
    """Holds `d/f`, which is 5's and from 2001, and a second name for it."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        file, link = tarfile.TarInfo("./d/f"), tarfile.TarInfo("d/same")
        file.size, file.uid, file.mode, file.mtime = 6, 5, 0o750, IN_2001 + 0.5
        link.type, link.linkname = tarfile.LNKTYPE, "./d/f"
        tar.addfile(file, io.BytesIO(b"packed"))
        tar.addfile(link)
    return packed.getvalue()


def test_stages_mounts_and_added_files_are_as_in_docker(node, build, site, tmp_path):
    served, url = site
    tree(served, {"page": "fetched"})
    tree(tmp_path, {"old.txt": "old", "src/a": "bound", "key": "hush", ".dockerignore": "key"})
    (tmp_path / "data.tar.gz").write_bytes(archive("w:gz"))
    for file in (tmp_path / "old.txt", served / "page"):
        os.utime(file, (IN_2001, IN_2001))
    dockerfile = f"""\
FROM --platform=linux/x86_64 small:1 AS maker
RUN mkdir -p /made/lib && echo made >/made/out && chown 3:4 /made/out && ln -s /made /link
FROM small:1 AS unused
RUN false
FROM small:1
ARG VERSION=3.11.7
WORKDIR /srv
RUN sleep 100000 & echo $! >/pid; echo export PROFILE=yes >>/etc/profile
RUN kill $$ && ! pidof sleep && echo "[$PROFILE] $PWD" >/seen
RUN mkdir -p /run/daemon && : >/run/daemon/note
COPY --from=maker /link/ stage/
COPY --from=small:1 /bin/busybox /opt/
COPY optional* /optional/
COPY old.txt ./
COPY --chmod=+x <<END /etc/motto
"${{VERSION%.*}}" \\$HOME
END
ADD data.tar.gz {url}/page added/
RUN --mount=type=cache,target=/var/cache/tool --mount=type=tmpfs,target=/memory \\
    --mount=source=src,target=/in --mount=from=maker,source=/made/out,target=/one \\
    --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY <<END
#!/bin/sh -e
touch /var/cache/tool/x /memory/x
if touch /in/x; then exit 1; fi
echo $(cat /in/a /one) $(cat /run/secrets/key) $KEY | tr h H >/mounted
END
RUN --mount=type=cache,target=/var/cache/tool --network=none ls /var/cache/tool >/cached \\
    && ! ip link show eth0
VOLUME /volume
CMD ["sh"]
"""
    secret = ("--secret", f"id=key,src={tmp_path}/key")
    log = build(dockerfile, *secret).stderr
    assert "CACHED" not in log and "Waiting" not in log
    sandbox = Sandbox.create("built")
    assert lines(sandbox, "cat /seen /etc/motto /mounted /cached stage/out; ls /run/daemon") == [
        *("[] /srv", '"3.11" $HOME', "boundmade HusH HusH", "x", "made", "note")
    ]
    files = "old.txt added/d/f added/page /etc/motto stage/out stage/lib /volume"
    assert lines(sandbox, f"stat -c '%u:%g %a %h' {files}") == [
        *("0:0 644 1", "5:0 750 2", "0:0 600 1", "0:0 755 1", "3:4 644 1", "0:0 755 2", "0:0 755 2")
    ]
    assert lines(sandbox, "stat -c %Y old.txt added/d/f added/page") == [str(IN_2001)] * 3
    assert output(sandbox, "cmp /opt/busybox /bin/busybox; cat added/d/same added/page") == (
        "packedfetched"
    )
    gone = "/made /optional /var/cache/tool /memory /in /one /run/secrets"
    assert output(sandbox, f"ls -d {gone}; true") == ""
    assert "hush" not in node.log() + node.cli("journal", "show").stdout

    dry = build(dockerfile, *secret, "--dry-run").stdout
    assert "secrets" not in json.loads(dry) and f"{url}/page" in dry


def test_chain_builds_on_templates_and_an_image_is_cached_by_its_digest(
    node, build, busybox, tmp_path
):
    layout = str(build_layout(tmp_path / "oci", [busybox], env={"PATH": "/bin", "A": "image"}))
    base = 'FROM anything\nSHELL ["sh", "-ec"]\nENV B=base\nRUN cat /proc/uptime >/stamp\n'
    build(base, "--image", layout, name="sweb.base.py.x86_64:latest")
    again = build(base, "--image", layout, name="my-base")
    assert "CACHED RUN" in again.stderr
    failed = build("FROM my-base\nRUN false; true", check=False)
    assert (failed.returncode, "exit status 1" in failed.stderr) == (1, True)
    child = "FROM sweb.base.py.x86_64:latest\nRUN echo $A $B >/both\nCMD echo $0 >>/both"
    assert "The start command has ended" in build(child).stderr
    sandbox = Sandbox.create("built")
    assert lines(sandbox, "cat /both /stamp") == [
        "image base",
        "sh",
        output(Sandbox.create("sweb.base.py.x86_64:latest"), "cat /stamp"),
    ]


@pytest.mark.full
def test_template_named_after_an_image_does_not_pass_for_its_latest(node, build):
    node.cli("pull", "small:1", "--memory", "256")
    refused = build("FROM small\nRUN true", check=False)
    assert (refused.returncode, "small:latest" in refused.stderr) == (1, True)


@pytest.mark.full
def test_image_s_shell_reads_steps_and_its_onbuild_is_refused(build, busybox, tmp_path):
    shell = build_layout(tmp_path / "shell", [busybox], shell=["env", "VIA=shell", "sh", "-c"])
    build("FROM any\nRUN echo $VIA >/seen\n", "--image", str(shell))
    assert lines(Sandbox.create("built"), "cat /seen") == ["shell"]
    triggers = build_layout(tmp_path / "triggers", [busybox], on_build=["RUN true"])
    refused = build("FROM any\n", "--image", str(triggers), check=False)
    assert (refused.returncode, "ONBUILD" in refused.stderr) == (1, True)


@pytest.mark.full
def test_cached_build_has_the_files_of_a_fresh_one(build):
    first = "RUN echo nameserver 10.0.0.1 >/etc/resolv.conf; : >/dev/shm/a; mount -t tmpfs a /bin"
    look = "RUN (cat /etc/resolv.conf; ls /dev/shm; hostname) >/seen #"
    seen = []
    for attempt in "12":
        log = build(f"FROM small:1\nRUN hostname other\n{first}\n{look}{attempt}").stderr
        assert log.count("CACHED") == 2 * len(seen)
        seen.append(lines(Sandbox.create("built"), "cat /seen"))
    assert seen == [["nameserver 169.254.0.22", "sandbox"]] * 2


@pytest.mark.full
def test_cache_mount_outlives_its_build_and_a_stage_keeps_no_writes(build):
    def count(step, *flags):
        mount = "--mount=type=cache,id=counts,target=/c,uid=7"
        build(f"FROM small:1\nUSER 7\nRUN {mount} : >/c/{step} && ls /c >/tmp/seen", *flags)
        return lines(Sandbox.create("built"), "cat /tmp/seen")

    assert [count("a"), count("b"), count("c", "--no-cache")] == [["a"], ["a", "b"], ["c"]]
    build("""\
FROM small:1 AS other
RUN echo first >/file
FROM small:1
RUN --mount=from=other,target=/other,rw echo second >/other/file
COPY --from=other /file /
""")
    assert lines(Sandbox.create("built"), "cat /file") == ["first"]


@pytest.mark.full
def test_scratch_takes_a_whole_stage_with_its_owners_and_odd_files(build):
    build("""\
FROM small:1 AS whole
RUN mkfifo /pipe && : >/setuid && chown 9:9 /setuid && chmod 4755 /setuid && ln /setuid /twin
RUN mkdir -p /a/b/c && : >/a/b/c/d.txt && : >/a/b/e.log && ln -s ./b//c /a/link
FROM whole AS heir
RUN : >/a/heir.txt
FROM scratch
COPY --from=whole / /
COPY --from=heir --parents --exclude=**/*.log /a/./ /kept/
COPY --from=heir --chown=1:2 /a/*.txt /a/none* /texts/
""")
    sandbox = Sandbox.create("built")
    assert lines(sandbox, "stat -c '%F %u %a %h' /pipe /setuid /texts/heir.txt") == [
        *("fifo 0 644 1", "regular empty file 9 4755 2", "regular empty file 1 644 1")
    ]
    assert lines(sandbox, "find /kept ! -type d | sort; readlink /a/link") == [
        *("/kept/b/c/d.txt", "/kept/heir.txt", "/kept/link", "./b//c")
    ]


@pytest.mark.full
def test_add_knows_archives_by_their_contents_and_checks_downloads(build, site, tmp_path):
    served, url = site
    for name, packed in [("a", archive()), ("b.bz2", archive("w:bz2")), ("c", archive("w:xz"))]:
        (tmp_path / name).write_bytes(packed)
    (tmp_path / "plain.tar.xz").write_bytes(lzma.compress(b"no archive"))
    (served / "d.tgz").write_bytes(archive("w:gz"))
    checksum = f"--checksum=sha256:{hashlib.sha256((served / 'd.tgz').read_bytes()).hexdigest()}"
    build(f"""\
FROM small:1
ADD a /o/a
ADD --chown=1 b.bz2 /o/b
ADD c plain.tar.xz /o/c/
ADD {checksum} {url}/d.tgz /o/
ADD --unpack {url}/d.tgz /o/e
ADD --unpack=false a /o/whole
""")
    sandbox = Sandbox.create("built")
    assert lines(sandbox, "cd /o; find * -type f ! -name same | sort; stat -c %u:%g b/d/f") == [
        *("a/d/f", "b/d/f", "c/d/f", "c/plain.tar.xz", "d.tgz", "e/d/f", "whole", "1:1")
    ]
    for step, words in [
        (f"ADD {checksum[:-4]}0000 {url}/d.tgz /", "its checksum is"),
        (f"ADD {url}/none?key=hush /", "404"),
        ("COPY --from=small:1 /none /", "/none was not found"),
        ("RUN --mount=from=small:1,source=/none,target=/a true", "cannot open its source"),
        ('RUN ["none"]', "cannot start 'none'"),
    ]:
        failed = build(f"FROM small:1\n{step}", check=False)
        assert (failed.returncode, words in failed.stderr) == (1, True), failed.stderr
        assert "hush" not in failed.stderr


@pytest.mark.full
def test_debian_runs_steps_in_dash_and_the_sdk_s_can_make_user_1000(node, build, registry):
    registry.push(standins.layout("debian"), "debian:12")
    build(r"""FROM debian:12
RUN echo '#!/bin/sh\necho hello' >/greet && chmod +x /greet && useradd -m app
USER app
RUN echo "$HOME [$USER]" >/dev/stdout >/tmp/who
""")
    assert lines(Sandbox.create("built"), "/greet; cat /tmp/who") == ["hello", "/home/app []"]

    for name in ("app", "user"):
        dockerfile = f"""\
FROM debian:12
ARG TOKEN=hush
RUN groupadd -g 1000 staffers && useradd -m -u 1000 -g 1000 {name} && echo $TOKEN >/during
USER {name}
RUN set -e; exit 0
"""
        Template.build(Template().from_dockerfile(dockerfile), "sdk", memory_mb=256)
        sandbox = Sandbox.create("sdk")
        assert lines(sandbox, 'id -u; cat /during; echo "[$TOKEN]"') == ["1000", "hush", "[]"]
        assert sandbox.commands.run("sudo id -u", user="user").stdout == "0\n"


@pytest.mark.full
def test_owners_proxies_and_stages_files_stay_where_docker_keeps_them(build, tmp_path):
    tree(tmp_path, {"home/app/f": "f", "x": "x"})
    with tarfile.open(tmp_path / "release.tar", "w") as tar:
        link = tarfile.TarInfo("current")
        link.type, link.linkname = tarfile.SYMTYPE, "v2"
        tar.addfile(link)
    dockerfile = """\
FROM scratch AS files
COPY x /bin/
FROM small:1
ARG OWNER MODE
ENV SEEN=[$http_proxy]
RUN mkdir -p /home/app /opt/current /etc && chown 5:5 /home/app && echo user:x:9:9::/: >/etc/passwd
COPY --parents --chown=$OWNER --chmod=$MODE home/app/f /
ADD release.tar /opt
RUN --mount=from=files,source=/bin,target=/w --mount=type=tmpfs,target=/w/stub true
COPY --from=files / /out/
USER $OWNER
RUN echo $(id -u) $SEEN $HTTP_PROXY >/seen
"""
    build(dockerfile, "--build-arg", "http_proxy=one")
    sandbox = Sandbox.create("built")
    looks = "cat /seen; stat -c %u /home/app /home/app/f; readlink /opt/current; find /out"
    assert lines(sandbox, looks) == ["0 [] one", "5", "0", "v2", "/out", "/out/bin", "/out/bin/x"]
    assert "CACHED RUN echo" in build(dockerfile, "--build-arg", "http_proxy=two").stderr


@pytest.mark.full
def test_stage_from_the_cache_outlasts_a_build_that_overflows_it(new_node, builder, tmp_path):
    node = new_node(config=builder.config + "[build]\ncache_max_steps = 2\n")
    first = "FROM small:1 AS first\nRUN echo kept >/file\n"
    second = "FROM small:1 AS second\nRUN :\nRUN :\nRUN :\nRUN sleep 1\n"
    last = "FROM scratch AS order\nCOPY --from=first /file /\nCOPY --from=second /bin /bin\n"
    for dockerfile in (first, first + second + last):
        tree(tmp_path, {"Dockerfile": dockerfile})
        node.delete_everything()
        log = node.cli("build", str(tmp_path), "-t", "built", "--memory", "256").stderr
    assert "CACHED RUN echo kept" in log
    assert output(Sandbox.create("built"), "cat /file") == "kept"
