"""Where the things under test are."""

import os
from pathlib import Path


def repository() -> Path:
    return Path(__file__).resolve().parents[2]


def aenv_binary() -> Path:
    return _existing("AENV_BIN", "target/release/aenv", "cargo build --release")


def deps_path() -> Path:
    return _existing("AENV_DEPS_PATH", "target/aenv-deps", "aenv setup")


def target() -> Path:
    return Path(os.environ.get("CARGO_TARGET_DIR") or repository() / "target").absolute()


def newer_qemu() -> Path:
    return _unpacked("newer-qemu/bin/qemu-system-x86_64", "scripts/test")


def older_kernel() -> Path:
    """Debian 12's stock kernel, laid out as `kernel/` in the deps."""
    return _unpacked("older-kernel", "scripts/lab")


def npm_program(name: str) -> Path:
    """Node 22, or E2B's CLI."""
    path = repository() / "tests/node_modules/.bin" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `npm ci` in tests/")
    return path


def _unpacked(name: str, script: str) -> Path:
    if not (path := target() / name).exists():
        raise FileNotFoundError(f"{path} is missing: run {script}")
    return path


def _existing(variable: str, default: str, remedy: str) -> Path:
    path = Path(os.environ.get(variable) or repository() / default).absolute()
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: set {variable}, or run `{remedy}`")
    return path
