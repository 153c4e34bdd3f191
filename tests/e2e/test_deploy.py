"""What deploy/ holds, as far as it can be run with no container engine."""

import json
import os
import re
import secrets
import signal
import subprocess

import pytest
from e2b import Sandbox

from harness import Node, aenv_binary, deps_path, procfs, repository, wait_until
from harness.gateway import Gateway
from harness.witness import ending

DEPLOY = repository() / "deploy"


def instruction(name):
    return json.loads(re.search(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])


class Container(Node):
    """The image's own command and Compose's configuration, in new PID and mount namespaces."""

    def __init__(self, directory):
        super().__init__(directory, env={"AENV_SNAPSHOT_STORE": str(directory / "store")})
        self.port, self.url = 8000, "http://127.0.0.1:8000"
        (directory / "bin").mkdir()
        (directory / "bin/aenv").symlink_to(aenv_binary())
        self.env["PATH"] = f"{directory}/bin:{os.environ['PATH']}"
        self.env["AENV_CONFIG_PATH"] = str(DEPLOY / "compose/node.toml")

    def spawn(self, *_, env=None):
        namespaces = ["unshare", "--pid", "--fork", "--mount", "--mount-proc", "--kill-child"]
        with (self.directory / "node.log").open("ab") as log:
            return subprocess.Popen(
                [*namespaces, *instruction("ENTRYPOINT"), *instruction("CMD")],
                env=self._environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def end(self, how):
        """Signals PID 1, as an engine does. When that exits, the kernel kills all the rest."""
        (init,) = procfs.children(self.process.pid)
        os.kill(init, how)
        status = self.process.wait(timeout=300)
        wait_until(lambda: not self.processes(), "the container is empty")
        return status


@pytest.mark.full
def test_replaced_container_pauses_its_sandboxes_and_the_next_resumes_them(tmp_path):
    with Container(tmp_path) as container:
        container.use()
        sandboxes = [Sandbox.create(timeout=900) for _ in range(2)]
        sleepers = [it.commands.run("sleep 9999", background=True).pid for it in sandboxes]
        for sandbox in sandboxes:
            sandbox.files.write("name", sandbox.sandbox_id)

        assert container.end(signal.SIGTERM) == 0, container.log()
        container.start()
        for sandbox, sleeper in zip(sandboxes, sleepers, strict=True):
            found = sandbox.commands.run(f"cat name /proc/{sleeper}/comm").stdout
            assert found == f"{sandbox.sandbox_id}sleep\n"

        # One that is killed takes its VMs along, and the next must not take other PIDs for them.
        paused, running = sandboxes
        paused.pause()
        container.end(signal.SIGKILL)
        container.start()
        last = ending(container, running.sandbox_id)
        assert last["platform_fault"] and last["kept"], last
        assert container.state(running.sandbox_id) is None
        assert paused.connect().files.read("name") == paused.sandbox_id
        assert container.end(signal.SIGTERM) == 0, container.log()


@pytest.mark.parametrize("folder", ["compose", "kubernetes"])
def test_node_takes_its_configuration(folder):
    # With its deps in place, this only reads the file.
    command = [aenv_binary(), "--config", DEPLOY / folder / "node.toml", "setup"]
    subprocess.run(command, env={"AENV_DEPS_PATH": deps_path()}, check=True)


def test_gateway_takes_composes_configuration(tmp_path):
    keys = {"AENV_API_KEY": secrets.token_hex(20), "AENV_CLUSTER_KEY": secrets.token_hex(32)}
    with Gateway(tmp_path, keys, config=(DEPLOY / "compose/gateway.toml").read_text()) as gateway:
        wait_until(lambda: "http://node2:8000" in gateway.log(), "it has looked for its nodes")


@pytest.mark.full
def test_compose_file_is_valid_and_names_the_gateways_nodes():
    def config(**keys):
        file = DEPLOY / "compose/compose.yaml"
        command = ["docker-compose", "--env-file=/dev/null", "-f", file, "config", "--format=json"]
        env = {"PATH": os.environ["PATH"], **keys}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert "docs/deploy.md" in config().stderr
    services = json.loads(config(AENV_API_KEY="a", AENV_CLUSTER_KEY="b").stdout)["services"]
    nodes = re.findall(r"http://(\w+):8000", (DEPLOY / "compose/gateway.toml").read_text())
    assert set(services) == {"setup", "gateway", *nodes}
    homes = set()
    for name, service in services.items():
        mounts = {volume["target"]: volume["source"] for volume in service["volumes"]}
        assert os.path.isfile(mounts[service["environment"]["AENV_CONFIG_PATH"]])
        if name in nodes:
            assert mounts["/var/lib/aenv-repository"] == "repository"
            homes.add(mounts["/var/lib/aenv"])
    assert len(homes) == 2
