"""A throwaway certificate authority, for test servers and their clients."""

import subprocess
from pathlib import Path


def issue(directory: Path, address: str = "127.0.0.1") -> Path:
    """Writes `ca`, `server` and `client`, each as `.crt` and `.key`, and returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)

    def make(name: str, *options: str) -> None:
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN=aenv-test-{name}"]
        command = ["openssl", "req", "-x509", "-days", "2", *key, *files, *options]
        subprocess.run(command, cwd=directory, capture_output=True, check=True)

    make("ca")
    leaf = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    make("server", *leaf, "-addext", f"subjectAltName=IP:{address}")
    make("client", *leaf)
    return directory
