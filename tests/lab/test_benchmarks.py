"""The benchmarks' own ways with a VMM work on KVM and ublk. What they measure is not judged."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from harness import Lab, repository

#: Between them, they restore a bare VMM, save its guest and let it go on.
ROWS = ["resume_cold", "snapshot_64m"]


@pytest.mark.full
def test_rows_run_unchanged_beside_the_bare_vmm(vmm, tmp_path):
    # The SDK makes no client without certificates, even for plain HTTP.
    with Lab(tmp_path, 4096, shared=[repository(), Path(sys.prefix), Path("/etc/ssl")]) as lab:
        lab.run("mkdir -p /var /data/tmp; ln -s /data/tmp /var/tmp")
        env = "AENV_BENCH_QUICK=1 AENV_BIN=/lab/aenv AENV_DEPS_PATH=/deps PYTHONPATH=tests"
        if vmm == "firecracker":
            env += " AENV_FIRECRACKER=/lab/firecracker"
        for name in ROWS:
            command = shlex.join([sys.executable, "-m", "benches", name, "--json"])
            output = lab.run(f"cd {shlex.quote(str(repository()))}; {env} {command}").stdout
            row = json.loads(output.splitlines()[-1])
            assert (row["name"], row["ours"] > 0, row["baseline"] > 0) == (name, True, True)
            assert f"vmm={vmm} accelerator=kvm disks=ublk" in output
