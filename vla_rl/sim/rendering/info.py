"""What draws a suite's frames on one machine, as a run's first lines and the doctor report it."""

from collections.abc import Callable
from ctypes.util import find_library
from dataclasses import dataclass, replace

from vla_rl.errors import UserError
from vla_rl.runtime import nvidia
from vla_rl.sim.rendering import opengl


@dataclass(frozen=True)
class RendererInfo:
    description: str
    software_cause: str | None = None  # if it draws on the CPU, why, and the fix
    has_nvidia_gpu: bool = False  # whether its machine has one
    warning: str | None = None  # of anything else


RendererProbe = Callable[[], RendererInfo]  # it is picklable, and is called on the machine that renders


def probe_opengl() -> RendererInfo:
    try:
        backend = opengl.choose_backend()
    except UserError as error:  # the first frame raises it, if any is needed
        return RendererInfo(f"none. {error}")
    result = opengl.try_backend(backend)
    if result.gl_renderer is None:
        return RendererInfo(f"{backend}, which fails: {result.error}")
    if not opengl.is_software(result.gl_renderer):
        return RendererInfo(f"{backend}, {result.gl_renderer} (hardware)", warning=result.warning)
    description = f"{backend}, {result.gl_renderer} (software, on the CPU)"
    return RendererInfo(description, _explain_software(backend), nvidia.has_nvidia_gpu())


def probe_imported_env() -> RendererInfo:
    """A user's environment draws as it likes, so only what OpenGL would give it is known."""
    info = probe_opengl()
    return replace(info, description=f"the environment's own code. OpenGL here is {info.description}")


def _explain_software(backend: str) -> str:
    if not nvidia.has_nvidia_gpu():
        return "The simulators' machine has no NVIDIA GPU. Run them on one that has; in a container, add `--gpus all`."

    egl = opengl.try_backend("egl")
    if egl.gl_renderer and not opengl.is_software(egl.gl_renderer):
        return f"MUJOCO_GL={backend} asks for it. Unset that to render on {egl.gl_renderer}."
    if find_library("EGL_nvidia") is None:
        return (
            "NVIDIA's EGL library, libEGL_nvidia.so.0, is missing. Start a container with "
            "NVIDIA_DRIVER_CAPABILITIES=all; elsewhere, install the driver's OpenGL package, such as libnvidia-gl."
        )
    failure = f" ({egl.error})" if egl.error else ""
    return (
        f"NVIDIA's EGL library is installed, but EGL does not use it{failure}. Install libegl1, check that "
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json exists, and unset MUJOCO_EGL_DEVICE_ID."
    )
