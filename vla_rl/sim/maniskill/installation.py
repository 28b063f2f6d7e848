"""Loading ManiSkill, and saying what to do when its package, a Vulkan driver or its assets are missing."""

import logging
import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.errors import UserError
from vla_rl.files import cache_dir
from vla_rl.sim.rendering.opengl import import_triton_first

# By the name under which ManiSkill downloads them: their folders.
_BRIDGE_ASSETS = {"bridge_v2_real2sim": "tasks/bridge_v2_real2sim_dataset", "widowx250s": "robots/widowx"}

# ManiSkill would repeat these for every environment or episode, and a user can do nothing about them.
_ROUTINE_WARNINGS = ("panda_wristcam is not in the task's list", "No initial pose set")

_NO_VULKAN = """ManiSkill needs a Vulkan driver, even without cameras, and none works here ({cause}).
With an NVIDIA GPU, install its Vulkan driver. In a container, set NVIDIA_DRIVER_CAPABILITIES=all.
Without one, install conda-forge's lavapipe, since Debian 12's is too old:
  micromamba create -p ~/lavapipe -c conda-forge mesa-lavapipe
  export VK_ICD_FILENAMES=~/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json
lavapipe also fails in a process that has loaded EGL, as MuJoCo does. Make ManiSkill's environments first."""


class Renderer(NamedTuple):
    backend: str  # ManiSkill's `render_backend`
    system: Any  # keeps the driver loaded


@cache
def load_maniskill() -> Renderer:
    """Start Vulkan, then import ManiSkill.

    The order matters. ManiSkill imports MuJoCo, whose EGL backend loads libraries that are too old for lavapipe.
    """
    if not find_spec("mani_skill"):
        raise UserError("ManiSkill is not installed. Run: pip install 'vla-rl[maniskill]'")
    os.environ.setdefault("MESA_SHADER_CACHE_DIR", str(cache_dir()))
    import_triton_first()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN brings its own
        renderer = start_vulkan(import_module("sapien"))
        mani_skill = import_module("mani_skill")
    mani_skill.logger.addFilter(_is_worth_logging)
    return renderer


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_ROUTINE_WARNINGS)


def start_vulkan(sapien: Any) -> Renderer:
    causes = []
    for backend in ("cuda", "cpu"):
        try:
            return Renderer(backend, sapien.render.RenderSystem(sapien.Device(backend)))
        except RuntimeError as error:
            causes.append(str(error).strip().splitlines()[0])
    raise UserError(_NO_VULKAN.format(cause="; ".join(dict.fromkeys(causes))))


def require_gpu_physics() -> None:
    """Refuse a machine without CUDA, or without the PhysX library that SAPIEN would download unasked."""
    if load_maniskill().backend != "cuda":
        raise UserError("env.sim_backend=gpu needs an NVIDIA GPU and its Vulkan driver. Set env.sim_backend=cpu.")
    physx_version = import_module("sapien.physx").version()
    library = Path.home() / ".sapien" / "physx" / physx_version / "libPhysXGpu_64.so"
    if not library.exists():
        raise UserError(
            f"env.sim_backend=gpu needs {library}. Download it with:\n"
            "  python -c 'import sapien; sapien.physx.enable_gpu()'"
        )


def bridge_asset_folder() -> Path:
    """Return ManiSkill's asset folder, if it holds the Bridge scenes and their robot.

    ManiSkill itself would ask on standard input whether to download them, and exit.
    """
    folder = Path(os.environ.get("MS_ASSET_DIR", Path.home() / ".maniskill")) / "data"
    missing = [name for name, path in _BRIDGE_ASSETS.items() if not (folder / path).exists()]
    if missing:
        commands = "".join(f"\n  python -m mani_skill.utils.download_asset {name}" for name in missing)
        raise UserError(f"The Bridge tasks need assets that {folder} lacks. Set MS_ASSET_DIR, or run:{commands}")
    return folder
