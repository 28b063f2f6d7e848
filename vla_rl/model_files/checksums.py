"""SHA-256 checksums of whole files. They find damage, and tell whether an input has changed."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

Checksums = dict[str, str]  # by the files' names

_THREADS = 8  # hashing releases the interpreter's lock
# A larger file is read once by each process. A smaller one could be hashed and edited within one tick of its timestamp.
_CACHED_BYTES = 32 * 2**20


def _stay_inside(checksums: Checksums) -> Checksums:
    for name in checksums:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError(f"it names '{name}', which is outside its folder.")
    return checksums


RelativeChecksums = Annotated[Checksums, AfterValidator(_stay_inside)]  # for a stored list of one folder's files


def checksum_files(paths: Mapping[str, Path]) -> Checksums:
    """Return the checksums of these files, under the same names."""
    names = sorted(paths)
    with ThreadPoolExecutor(_THREADS) as executor:
        checksums = executor.map(checksum, [paths[name] for name in names])
        return dict(zip(names, checksums, strict=True))


def checksum_folder(folder: Path, known: Checksums | None = None) -> Checksums:
    """Return the checksums of all the files below a folder, by their relative names. `known` ones are not read."""
    known = known or {}
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    checksums = known | checksum_files({name: path for name, path in paths.items() if name not in known})
    return dict(sorted(checksums.items()))


def name_files(paths: Iterable[Path]) -> dict[str, Path]:
    """Return files by their own names, which a move does not change. Namesakes keep some of their folders."""
    named: dict[str, Path] = {}
    for path in dict.fromkeys(paths):
        names = (str(Path(*path.parts[-depth:])) for depth in range(1, len(path.parts) + 1))
        named[next(name for name in names if name not in named)] = path
    return named


def checksum(path: Path) -> str:
    if path.stat().st_size < _CACHED_BYTES:
        return _read_checksum(path)
    return _cached_checksum(path.resolve(), file_stamp(path))


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change when a file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def find_mismatches(folder: Path, recorded: Checksums) -> list[str]:
    """Return the names of the recorded files that are missing from `folder`, or whose content is another."""
    present = {name: folder / name for name in recorded if (folder / name).is_file()}
    actual = checksum_files(present)
    return [name for name, expected in recorded.items() if actual.get(name) != expected]


def changed_names(before: Checksums, after: Checksums) -> list[str]:
    """Return the names of the files that were changed, added or removed."""
    return sorted(name for name in before | after if before.get(name) != after.get(name))


@lru_cache(maxsize=1024)
def _cached_checksum(path: Path, stamp: tuple[int, ...]) -> str:
    return _read_checksum(path)


def _read_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
