"""Cuts this process off from the host's network and mounts."""

import ctypes
import os
import signal
import socket
import subprocess

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


def isolate() -> None:
    """Enters a network namespace with only loopback, and a private mount namespace.

    Namespaces belong to threads, so this must come before the first thread is started. From
    here on, SIGTERM raises `KeyboardInterrupt`.
    """
    if os.geteuid() != 0:
        raise PermissionError("nodes create namespaces and mounts: run this as root")
    if not os.path.exists("/dev/fuse"):
        raise FileNotFoundError("no /dev/fuse: load the fuse module, or pass the device in")
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError("isolate() was called after a thread was started")
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot create namespaces, which needs CAP_SYS_ADMIN")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # VMs outlive their node by design, so only unwinding through `Node.close` ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            del os.environ[name]


_ports_given: set[int] = set()


def free_port() -> int:
    """A port that stays free while its node is down: the kernel never picks one this low."""
    for port in range(20000, 30000):
        with socket.socket() as probe:
            if port not in _ports_given and probe.connect_ex(("127.0.0.1", port)) != 0:
                _ports_given.add(port)
                return port
    raise RuntimeError("no free port")
