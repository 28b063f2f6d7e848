"""Importing hf-libero and robosuite without a prompt, a download or a write to the user's home."""

import logging
import os
import secrets
import warnings
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from vla_rl.config.fields import RendererName
from vla_rl.errors import UserError
from vla_rl.files import atomic_write, cache_dir, set_numba_cache_dir
from vla_rl.sim.libero.without_opengl import deferred_opengl
from vla_rl.sim.rendering.egl import device_variable
from vla_rl.sim.rendering.opengl import load_backend

# How every stock environment is built. Rendering and the step limit are ours, and a reset keeps the compiled model.
ENV_OPTIONS = {"use_camera_obs": False, "has_offscreen_renderer": False, "hard_reset": False, "ignore_done": True}


def import_robosuite(renderer: RendererName = "opengl") -> ModuleType:
    if renderer == "opengl":
        load_backend()  # robosuite would otherwise insist on EGL
    set_numba_cache_dir()
    logging.getLogger("robosuite_logs").disabled = True  # it warns of a private macro file that nothing needs
    # robosuite takes EGL's device numbers for CUDA's, and refuses one that is not in CUDA_VISIBLE_DEVICES.
    with device_variable(None), deferred_opengl() if renderer == "cpu" else nullcontext():
        return _import("robosuite")


@cache
def import_libero(assets: Path, renderer: RendererName = "opengl") -> ModuleType:
    """Import LIBERO so that it reads its assets from this folder, and return `libero.libero.envs.env_wrapper`."""
    import_robosuite(renderer)
    os.environ.setdefault("MPLCONFIGDIR", str(cache_dir() / "matplotlib"))
    os.environ["LIBERO_CONFIG_PATH"] = str(_write_config())
    libero: Any = _import("libero.libero")
    libero._assets_path_cache = str(assets)  # LIBERO ignores the `assets` key of its own config
    return _import("libero.libero.envs.env_wrapper")


def package_root() -> Path:
    """Return the folder of `libero.libero`, without importing it."""
    spec = find_spec("libero")
    if spec is None or not spec.submodule_search_locations:
        raise UserError("LIBERO is not installed. Install vla-rl with its `libero` extra: pip install '.[libero]'.")
    outer_folder = next(iter(spec.submodule_search_locations))
    return Path(outer_folder, "libero")


def _import(name: str) -> ModuleType:
    package_root()  # raises if LIBERO is not installed
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_module(name)
    except ImportError as error:
        raise UserError(
            f"{name} cannot be imported: {error}. If a system library is missing, "
            "`apt-get install libgl1 libglib2.0-0 libxcb1` adds those that OpenCV needs."
        ) from None


def _write_config() -> Path:
    """Write hf-libero's config file into the cache, and return its folder.

    Without the file, hf-libero asks a question on the terminal and writes its own to the home folder.
    """
    root = package_root()
    folder = cache_dir() / "libero-config"
    folder.mkdir(exist_ok=True)
    paths = {"benchmark_root": root, "bddl_files": root / "bddl_files", "init_states": root / "init_files"}

    # Workers write the file at the same time, so each writes its own and moves it into place.
    with atomic_write(folder / "config.yaml", attempt=secrets.token_hex(4)) as scratch:
        scratch.write_text(yaml.safe_dump({key: str(path) for key, path in paths.items()}))
    return folder
