"""What the agent does for images that are unlike `base`."""

import pytest
from e2b import InvalidArgumentException, Sandbox


def test_a_sandboxs_path_holds_against_debians_profile(node):
    sandbox = Sandbox.create(envs={"PATH": "/opt/tool/bin:/usr/bin:/bin"})
    for user in ("user", "root"):
        path = sandbox.commands.run("echo $PATH", user=user).stdout
        assert path.startswith("/opt/tool/bin:/usr/bin:/bin:/usr/local/"), path


def test_another_shell_stands_in_for_a_missing_bash(sandbox):
    sandbox.files.rename("/bin/bash", "/usr/local/bin/bash")
    assert sandbox.commands.run("echo $0").stdout == "bash\n"
    sandbox.files.remove("/usr/local/bin/bash")
    assert sandbox.commands.run("echo $0").stdout == "/bin/sh\n"
    sandbox.files.remove("/bin/sh")
    with pytest.raises(InvalidArgumentException, match="neither bash nor sh"):
        sandbox.commands.run("true")


def test_the_name_server_is_the_node_until_the_sandbox_changes_it(sandbox):
    assert sandbox.files.read("/etc/resolv.conf") == "nameserver 169.254.0.22\n"
    sandbox.commands.run("sed -i s/169.254.0.22/127.0.0.1/ /etc/resolv.conf", user="root")
    sandbox.pause()
    assert sandbox.connect().files.read("/etc/resolv.conf") == "nameserver 127.0.0.1\n"
