"""LIBERO's meshes and textures, which hf-libero does not ship."""

import os
import sys
from functools import cache
from pathlib import Path

from vla_rl.errors import UserError
from vla_rl.files import cache_dir

HUB_DATASET = "lerobot/libero-assets"
VARIABLE = "VLA_RL_LIBERO_ASSETS"
_FOLDERS = ("articulated_objects", "scenes", "stable_hope_objects", "stable_scanned_objects", "turbosquid_objects")


def copy_for_tests() -> Path:
    """Where `make test` keeps its hash-checked copy."""
    return cache_dir() / "libero-test-assets"


def find_assets(named: str | None) -> Path:
    """The folder that the user names, else the official download."""
    named = named or os.environ.get(VARIABLE)
    if not named:
        return _downloaded(cache_dir() / "libero-assets")
    folder = Path(named).expanduser().resolve()
    if missing := [name for name in _FOLDERS if not (folder / name).is_dir()]:
        raise UserError(
            f"{folder} is not LIBERO's asset folder: it lacks {', '.join(missing)}. Check env.assets and {VARIABLE}."
        )
    return folder


@cache
def _downloaded(folder: Path) -> Path:
    if folder.is_dir():
        return folder
    from filelock import FileLock
    from huggingface_hub import snapshot_download

    partial = folder.with_suffix(".partial")  # an interrupted download continues from here
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                snapshot_download(HUB_DATASET, repo_type="dataset", local_dir=partial)
                if not all((partial / name).is_dir() for name in _FOLDERS):
                    raise OSError("the download is incomplete")
                partial.rename(folder)
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        failure = f"LIBERO's assets could not be downloaded from the hub's {HUB_DATASET} ({type(error).__name__})."
        if copy_for_tests().is_dir():
            sys.stderr.write(f"{failure} Using the test copy in {copy_for_tests()} instead.\n")
            return copy_for_tests()
        raise UserError(
            f"{failure} Fetch them elsewhere, and name their folder with env.assets or {VARIABLE}."
        ) from None
    return folder
