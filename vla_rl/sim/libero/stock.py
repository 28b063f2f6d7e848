"""Importing hf-libero and robosuite without a prompt, a download or a write to the user's home."""

import logging
import os
import tempfile
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType

import yaml

from vla_rl.errors import UserError
from vla_rl.files import cache_dir
from vla_rl.sim.libero.suite import package_root
from vla_rl.sim.rendering import load_backend


def import_libero(assets: Path) -> ModuleType:
    """Returns `libero.libero.envs.env_wrapper`."""
    load_backend()  # robosuite would otherwise insist on EGL
    os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_dir() / "numba"))
    os.environ.setdefault("MPLCONFIGDIR", str(cache_dir() / "matplotlib"))
    os.environ["LIBERO_CONFIG_PATH"] = str(_write_config())
    logging.getLogger("robosuite_logs").disabled = True  # it warns of a private macro file that nothing needs
    try:
        with warnings.catch_warnings(action="ignore"):
            # The config's own `assets` key is ignored by hf-libero.
            vars(import_module("libero.libero"))["_assets_path_cache"] = str(assets)
            return import_module("libero.libero.envs.env_wrapper")
    except ImportError as error:
        raise UserError(
            f"LIBERO cannot be imported: {error}. If a system library is missing, "
            "`apt-get install libgl1 libglib2.0-0 libxcb1` adds those that OpenCV needs."
        ) from None


def _write_config() -> Path:
    """Without this file, hf-libero asks a question on the terminal and writes its own to the home folder."""
    root, folder = package_root(), cache_dir() / "libero-config"
    folder.mkdir(exist_ok=True)
    paths = {"benchmark_root": root, "bddl_files": root / "bddl_files", "init_states": root / "init_files"}
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:  # workers write it at the same time
        yaml.safe_dump({key: str(path) for key, path in paths.items()}, file)
    Path(file.name).replace(folder / "config.yaml")
    return folder
