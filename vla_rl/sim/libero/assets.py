"""LIBERO's meshes and textures, which hf-libero does not ship."""

import os
import sys
from functools import cache
from pathlib import Path

from vla_rl.errors import UserError
from vla_rl.files import cache_dir, expand_home

HUB_DATASET = "lerobot/libero-assets"
VARIABLE = "VLA_RL_LIBERO_ASSETS"
_SUBFOLDERS = ("articulated_objects", "scenes", "stable_hope_objects", "stable_scanned_objects", "turbosquid_objects")


def copy_for_tests() -> Path:
    """Return the folder in which `make test` keeps its hash-checked copy."""
    return cache_dir() / "libero-test-assets"


def find_assets(configured: str | None) -> Path:
    """Return the folder that `env.assets` or the environment variable names, or else the official download."""
    location = configured or os.environ.get(VARIABLE)
    if not location:
        return _find_or_download(cache_dir() / "libero-assets")

    folder = expand_home(location).resolve()
    missing = _missing_subfolders(folder)
    if missing:
        raise UserError(
            f"{folder} is not LIBERO's asset folder: it lacks {', '.join(missing)}. Check env.assets and {VARIABLE}."
        )
    return folder


def _missing_subfolders(folder: Path) -> list[str]:
    return [name for name in _SUBFOLDERS if not (folder / name).is_dir()]


@cache
def _find_or_download(folder: Path) -> Path:
    """Return `folder`, downloading it if need be. If that fails, return the tests' copy where there is one."""
    if folder.is_dir():
        return folder
    try:
        _download(folder)
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        failure = f"LIBERO's assets could not be downloaded from the hub's {HUB_DATASET} ({type(error).__name__})."
        test_copy = copy_for_tests()
        if test_copy.is_dir():
            sys.stderr.write(f"{failure} Using the test copy in {test_copy} instead.\n")
            return test_copy
        raise UserError(
            f"{failure} Fetch them elsewhere, and name their folder with env.assets or {VARIABLE}."
        ) from None
    return folder


def _download(folder: Path) -> None:
    from filelock import FileLock
    from huggingface_hub import snapshot_download

    partial = folder.with_suffix(".partial")  # an interrupted download continues from here
    with FileLock(folder.with_suffix(".lock")):
        if folder.is_dir():  # another process downloaded it while this one waited for the lock
            return
        snapshot_download(HUB_DATASET, repo_type="dataset", local_dir=partial)
        if _missing_subfolders(partial):
            raise OSError("the download is incomplete")
        partial.rename(folder)
