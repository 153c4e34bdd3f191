"""A Harbor trial on KVM and ublk."""

import shutil

import pytest

from harness import clients
from harness.images import upload
from harness.registry import build_layout


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_harbor_trial_scores_1(node, tmp_path):
    # The lab reaches no registry.
    image = upload(node, build_layout(tmp_path / "oci", [clients.shell_layer(tmp_path / "root")]))
    task = shutil.copytree(clients.TASKS / "harbor/sort", tmp_path / "sort")
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace(clients.SHELL_IMAGE, image))
    assert clients.harbor(node, tmp_path / "worker", task) == [1]
    for row in node.request("GET", "/templates").json():
        if not row["isDefault"]:
            assert node.request("DELETE", f"/templates/{row['templateID']}").status == 204
    node.request("DELETE", "/aenv/build-cache")
