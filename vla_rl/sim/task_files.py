"""Listing a user's files of tasks."""

from pathlib import Path

from vla_rl.errors import UserError


def task_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return a folder's files with one of these suffixes in the order of their names, or a file that has one.

    A folder's hidden files are left out, such as the `._NAME` that macOS writes beside each.
    """
    if not path.is_dir():
        return [path] if path.suffix.lower() in suffixes else []
    try:
        files = sorted(path.iterdir())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return [file for file in files if file.suffix.lower() in suffixes and not file.name.startswith(".")]
