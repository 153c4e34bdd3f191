"""What the end-to-end tests and the lab's tests share: isolation, `node`, and logs on failure."""

import os
from functools import cache

import pytest

import harness


def pytest_configure():
    try:
        harness.aenv_binary()
        harness.deps_path()
        harness.isolate()
    except OSError as error:
        raise pytest.UsageError(error) from None


def pytest_collection_modifyitems(config, items):
    if os.environ.get("AENV_FULL") != "1":
        slow = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_addoption(parser):
    parser.addoption(
        "--claims",
        metavar="DIR",
        help="share the files with other runs that name this directory. pytest-xdist will not do, "
        "as each run needs namespaces of its own",
    )


@cache
def claim(path):
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    claims = item.config.getoption("--claims")
    # True tells pytest that the test has been dealt with.
    return True if claims and not claim(f"{claims}/{item.path.name}") else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        fixtures = (getattr(item, "funcargs", None) or {}).items()
        nodes = {it: name for name, it in fixtures if isinstance(it, harness.Api)}
        for node, name in nodes.items():
            report.sections.append((f"end of the log of {name}", node.log()[-4000:]))
    return report


@pytest.fixture
def node(shared_node):
    """The suite's shared node, empty, with the SDK pointed at it.

    A test leaves it running, and is also a test for leaks.
    """
    shared_node.use()
    yield shared_node
    shared_node.delete_everything()
    shared_node.assert_no_leaks()
