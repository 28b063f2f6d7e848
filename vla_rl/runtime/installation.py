"""What this process runs on: the version of vla-rl's code, the other packages, and the machine."""

import hashlib
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import psutil
from pydantic import BaseModel

from vla_rl import __version__

_PACKAGE = Path(__file__).parents[1]


class CodeVersion(BaseModel):
    version: str
    checksum: str  # of the package's source files, which tells versions apart where there is no commit
    commit: str | None = None
    has_uncommitted_changes: bool = False

    def __str__(self) -> str:
        if self.commit is None:
            return f"vla-rl {self.version}, source checksum {self.checksum[:12]}"
        changes = f" with changes, source checksum {self.checksum[:12]}" if self.has_uncommitted_changes else ""
        return f"vla-rl {self.version}, commit {self.commit[:12]}{changes}"


@cache
def describe_code() -> CodeVersion:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, _PACKAGE.rglob("*.py"))):  # an editor's lock is a link to nowhere
        digest.update(path.relative_to(_PACKAGE).as_posix().encode())
        digest.update(path.read_bytes())
    return CodeVersion(
        version=__version__,
        checksum=digest.hexdigest(),
        commit=_git("rev-parse", "HEAD") or None,
        has_uncommitted_changes=bool(_git("status", "--porcelain", "--", _PACKAGE.name)),
    )


def _git(*arguments: str) -> str:
    """Return nothing outside a checkout of vla-rl. An installed copy may lie inside somebody else's repository."""
    checkout = _PACKAGE.parent
    if (checkout / ".git").exists():
        with suppress(OSError):
            command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            return "" if result.returncode else result.stdout.strip()
    return ""


@cache
def installed_packages() -> dict[str, str]:
    packages: dict[str, str] = {}
    for distribution in distributions():
        metadata = distribution.metadata
        if metadata and "Name" in metadata and "Version" in metadata:
            packages.setdefault(metadata["Name"].lower(), metadata["Version"])  # the first is the one that is imported
    return {"python": platform.python_version(), **dict(sorted(packages.items()))}


def describe_machine() -> dict[str, str]:
    """It has no host name, since runs get shared."""
    return {
        "processor": _processor_name(),
        "cores": str(psutil.cpu_count()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": platform.platform(),
    }


def _processor_name() -> str:
    with suppress(OSError):
        match = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if match:
            return match[1]
    return platform.machine()
