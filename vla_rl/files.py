"""Where files live, and how they are written so that a crash leaves the old or the new one, never half of one."""

import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError


def shipped(folder: str) -> Path:
    """`configs` or `envs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


def cache_dir() -> Path:
    """`$VLA_RL_CACHE`, else a folder in the Python environment, else one in the temp directory. Never the home."""
    if named := os.environ.get("VLA_RL_CACHE"):
        folder = Path(named).expanduser()
    elif os.access(sys.prefix, os.W_OK):
        folder = Path(sys.prefix, "var", "cache", "vla-rl")
    else:
        folder = Path(tempfile.gettempdir(), f"vla-rl-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise UserError(f"{folder} belongs to another user. Set VLA_RL_CACHE to a folder of your own.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy or download the whole folder.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


def check_format(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(f"{path} has format {found!r}, and this release reads up to format {newest}. Upgrade vla-rl.")


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_new(folder: Path) -> None:
    """Refuse an output folder that already holds something or cannot be made."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not empty. Name a new folder, or remove it.")
    make_folder(folder.parent)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Name another folder.") from None
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}. Name another folder.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder beside `folder`, which takes its name only if the block succeeds."""
    folder = folder.resolve()
    require_new(folder)
    if folder.is_mount():
        raise UserError(f"{folder} is a mount point, which cannot be replaced in one step. Name a folder inside it.")
    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    partial.mkdir()
    try:
        yield partial
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    commit_folder(partial, folder)


def commit_folder(partial: Path, folder: Path) -> None:
    for path in [*partial.rglob("*"), partial]:
        flush(path)
    try:
        partial.replace(folder)
    except OSError as error:
        raise UserError(f"Cannot put the result in {folder}: {error.strerror}. It is whole, in {partial}.") from None
    flush(folder.parent)


def safe_name(text: str) -> str:
    """A user's text as part of a file name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:100]
