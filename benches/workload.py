"""What a coding agent does, as a script: search, read, edit, run the tests, commit.

The code and its tests are modules of Debian's Python. A task is one module, and its rollouts
differ in what they look for, read and change. The same arguments give the same turns.
"""

import random
from collections.abc import Iterator
from itertools import count, islice

from harness import Node, standins

from .client import Client, Sandbox

TEMPLATE = "workload"
LIBRARY = "/usr/lib/python3.11"
#: Each one's tests take an emulated guest a few seconds at most.
TASKS = (
    *("textwrap", "shlex", "fnmatch", "plistlib", "colorsys", "graphlib", "optparse", "getopt"),
    *("string", "quopri", "reprlib", "ipaddress", "copy", "fractions", "mimetypes", "base64"),
)
WORDS = ("return", "raise", "import", "class", "None", "self", "error", "default", "len", "while")


def make_template(node: Node, memory_mib: int = 1024) -> str:
    image = f"oci:{standins.layout('workload')}"
    node.cli("pull", image, "--name", TEMPLATE, "--memory", str(memory_mib))
    return TEMPLATE


def run(client: Client, sandbox: Sandbox, script: str) -> str:
    return client.run(sandbox, "/bin/bash", "-c", f"set -e; mkdir -p /repo; cd /repo; {script}")


def checkout(task: str) -> str:
    """Makes the task's repository, which its rollouts start from."""
    return (
        f"cp {LIBRARY}/{task}.py mine_{task}.py; cp -r {LIBRARY}/email {LIBRARY}/json .;"
        "rm -r */__pycache__; mkdir vendored; mv email json vendored;"
        f"sed -E 's/^import {task}$/import mine_{task} as {task}/;"
        f"s/^from {task} import/from mine_{task} import/' {LIBRARY}/test/test_{task}.py >tests.py;"
        "git init -q; git config user.name agent; git config user.email agent@localhost;"
        "echo __pycache__ >.gitignore; git add .; git commit -qm Begin"
    )


def turns(task: str, rollout: int, length: int) -> list[str]:
    return list(islice(_rounds(task, random.Random(f"{task} {rollout}")), length))


def _rounds(task: str, choices: random.Random) -> Iterator[str]:
    module = f"mine_{task}.py"
    for number in count(1):
        word, line = choices.choice(WORDS), choices.randrange(1, 150)
        yield f"git grep -n -w {word} | sed -n {line},+40p"
        yield f"sed -n {line},+80p {choices.choice([module, 'tests.py'])}"
        # A copy of some of the library's own text, as a comment in the middle of the module.
        source = f"{LIBRARY}/{choices.choice(TASKS)}.py"
        lines = f"{choices.randrange(1, 80)},+{choices.randrange(5, 30)}"
        yield (
            f"sed -n '{lines}s/^/# /p' {source} >patch;"
            f"at=$(grep -nE '^(def|class) ' {module} | cut -d: -f1 |"
            "shuf --random-source=patch -n1);"
            f'sed -i "$((at - 1))r patch" {module}; rm patch; git diff --stat'
        )
        yield "python3 -m unittest -q tests 2>&1"
        yield f"git commit -qam 'Note on {word}, step {number}'; git log --oneline | wc -l"


#: Prints what two sandboxes share only if their work is the same.
FINGERPRINT = "git log --format=%T; git status --short; cat *.py | md5sum"
