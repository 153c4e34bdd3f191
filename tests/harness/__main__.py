"""`python -m harness COMMAND...` runs a command against a throwaway node."""

import subprocess
import sys
import tempfile
from pathlib import Path

from . import Node, isolate


def main() -> int:
    isolate()
    with tempfile.TemporaryDirectory() as directory, Node(Path(directory)) as node:
        print(node.backends(), flush=True)
        node.use()
        status = subprocess.call(sys.argv[1:])
        if status != 0:
            print(f"The end of the node's log:\n{node.log()[-4000:]}", file=sys.stderr)
        return status


if __name__ == "__main__":
    sys.exit(main())
