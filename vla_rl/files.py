"""Where files live, and how they are read and written.

Writes are atomic: a file or folder is written under a hidden `.partial` name and then renamed. A crash therefore leaves
the old version or the new one, never half of one.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vla_rl.errors import NewerFormat, UserError

Paths = str | Path | Sequence[str | Path]  # one or several


def shipped(folder: str) -> Path:
    """Return the folder `configs` or `envs`, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


def as_paths(names: Paths) -> list[Path]:
    return [Path(names)] if isinstance(names, str | Path) else [Path(name) for name in names]


def expand_home(path: str | Path) -> Path:
    """Expand a leading `~`. `~name` is refused if there is neither such a user nor such a file."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises a RuntimeError)
    if str(path).startswith("~") and not expanded.is_absolute() and not os.path.lexists(expanded.parts[0]):
        raise UserError(f"{path} starts with the home of a user who does not exist. Yours is ~/.")
    return expanded


def cache_dir() -> Path:
    """Create and return the cache folder, which is never put in the home directory by default.

    It is `$VLA_RL_CACHE` if that is set, else a folder in the Python environment, else one in the temp directory.
    """
    configured = os.environ.get("VLA_RL_CACHE")
    if configured:
        folder = expand_home(configured)
    elif os.access(sys.prefix, os.W_OK):
        folder = Path(sys.prefix, "var", "cache", "vla-rl")
    else:
        folder = Path(tempfile.gettempdir(), f"vla-rl-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise UserError(f"{folder} belongs to another user. Set VLA_RL_CACHE to a folder of your own.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def set_numba_cache_dir() -> str:
    """Point numba at the cache, unless the user chose a folder. A package's own may be read-only."""
    return os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_dir() / "numba"))


def safe_name(text: str) -> str:
    """Turn a user's text into something that can be part of a file name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:100]


def read_limited(path: Path, max_bytes: int, kind: str) -> bytes:
    """Read a file that one of our parsers is to take whole. `kind` names such files, as in "YAML files"."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >= 2**20 else f"{max_bytes >> 10} KiB"
        raise UserError(f"{path} is larger than {limit}, the limit for {kind}.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy or download the whole folder.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


def check_format(version: object, newest: int, path: Path) -> None:
    """Refuse a file whose format version is not one from 1 to `newest`."""
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} states no format version. It is damaged, or vla-rl did not write it.")
    if version > newest:
        raise NewerFormat(f"{path} has format {version}, and this release reads up to format {newest}. Upgrade vla-rl.")


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path, attempt: str | None = None) -> Path:
    """Return the hidden name under which `path` is written. An `attempt` token keeps several writers apart."""
    if attempt is None:
        return path.with_name(f".{path.name}.partial")
    return path.with_name(f".{path.name}.{attempt}.partial")


@contextmanager
def atomic_write(path: Path, attempt: str | None = None) -> Iterator[Path]:
    """Yield a scratch path for a file or a link, which replaces `path` only if the block succeeds."""
    scratch = partial_path(path, attempt)
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
