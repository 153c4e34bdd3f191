"""The block daemon's own tests of its ublk frontend, which need a kernel with the driver."""

import os
import re

from harness import Lab, aenv_binary


def test_the_block_daemons_ublk_tests_pass(tmp_path):
    built = aenv_binary().resolve().parent
    programs = [path for path in built.glob("deps/daemon-*") if not path.suffix]
    assert programs, f"no tests in {built}: run `cargo build --release --all-targets`"
    tests = max(programs, key=os.path.getmtime)
    with Lab(tmp_path) as lab:
        lab.install(built / "aenv-ublkd")
        lab.install(tests)
        output = lab.run(f"TMPDIR=/data '{tests}' --include-ignored ublk::").stdout
    print(output)
    assert re.search(r"test result: ok\. [1-9]", output)
