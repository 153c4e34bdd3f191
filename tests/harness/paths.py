"""Where the things under test are."""

import os
from pathlib import Path


def repository() -> Path:
    return Path(__file__).resolve().parents[2]


def aenv_binary() -> Path:
    return _existing("AENV_BIN", "target/release/aenv", "cargo build --release")


def deps_path() -> Path:
    return _existing("AENV_DEPS_PATH", "target/aenv-deps", "aenv setup")


def npm_program(name: str) -> Path:
    """Node 22, or E2B's CLI."""
    path = repository() / "tests/node_modules/.bin" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `npm ci` in tests/")
    return path


def _existing(variable: str, default: str, remedy: str) -> Path:
    path = Path(os.environ.get(variable) or repository() / default).absolute()
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: set {variable}, or run `{remedy}`")
    return path
