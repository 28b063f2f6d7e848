"""Which EGL device a rank renders on, and what is said of the renderer. The GPUs are stand-ins."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from vla_rl import UserError
from vla_rl.runtime import nvidia
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering import egl, info, opengl
from vla_rl.sim.rendering.egl import DEVICE_VARIABLE, EglDevice
from vla_rl.sim.rendering.opengl import ProbeResult

MESA = EglDevice(is_nvidia=False, cuda_ordinal=None)
OTHER_GPU = EglDevice(is_nvidia=True, cuda_ordinal=None)
OWN_GPU = EglDevice(is_nvidia=True, cuda_ordinal=0)
LLVMPIPE = ProbeResult("llvmpipe (LLVM 15.0.6, 256 bits)")
H100 = ProbeResult("NVIDIA H100/PCIe/SSE2")


@pytest.fixture
def machine(monkeypatch):
    """Return a function that sets the EGL devices, and the variables that a rank sees."""

    def set_up(devices, visible=None, exported=None):
        monkeypatch.setattr(egl, "list_devices", lambda: devices)
        for name, value in (("CUDA_VISIBLE_DEVICES", visible), (DEVICE_VARIABLE, exported)):
            monkeypatch.delenv(name, raising=False)
            if value is not None:
                monkeypatch.setenv(name, value)

    return set_up


@pytest.mark.parametrize(
    ("devices", "visible", "expected"),
    [
        ([OTHER_GPU, OTHER_GPU, OWN_GPU, MESA], "5", "2"),
        ([EglDevice(True, 1), OWN_GPU], None, "1"),
        ([MESA], "3", None),
        ([MESA, OTHER_GPU], "0", "1"),
        ([OTHER_GPU, OTHER_GPU], "", None),
    ],
)
def test_egl_takes_the_first_gpu_that_cuda_shows(machine, devices, visible, expected):
    machine(devices, visible)
    assert egl.choose_device() == (expected, None)


def test_without_a_match_the_ranks_are_spread_and_warned(machine):
    choices = []
    for rank in range(8):
        machine([MESA] + [OTHER_GPU] * 8, visible=str(rank))
        choices.append(egl.choose_device())
    assert [choice.device for choice in choices] == list("12345678")
    assert all("No EGL device matches" in choice.warning for choice in choices)


@pytest.mark.parametrize(("gpus", "visible"), [(2, "MIG-4f1c"), (1, "3")])
def test_ranks_that_cannot_be_spread_are_warned(machine, gpus, visible):
    machine([OTHER_GPU] * gpus, visible)
    assert "render on the first GPU" in egl.choose_device().warning


def test_an_exported_device_wins_and_is_warned_of_on_other_ranks(machine):
    machine([OWN_GPU, OTHER_GPU], visible="0", exported="0")
    assert egl.choose_device() == ("0", None)
    machine([OTHER_GPU, OWN_GPU], visible="1", exported="0")
    choice = egl.choose_device()
    assert choice.device == "0"
    assert f"{DEVICE_VARIABLE}=0 makes every rank" in choice.warning


@pytest.mark.parametrize(("exported", "expected"), [(None, "1"), ("0", "0")])
def test_mujoco_is_given_the_device_and_the_environment_is_restored(machine, monkeypatch, exported, expected):
    machine([OTHER_GPU, OWN_GPU], visible="1", exported=exported)
    backend = SimpleNamespace(GLContext=lambda *size: os.environ[DEVICE_VARIABLE])
    monkeypatch.setattr(opengl, "choose_backend", lambda: "egl")
    monkeypatch.setattr(opengl, "load_backend", lambda: backend)
    assert opengl.create_gl_context(8) == expected
    assert os.environ.get(DEVICE_VARIABLE) == exported


@pytest.mark.slow
def test_robosuite_imports_on_a_rank_whose_gpu_is_not_the_exported_device():
    pytest.importorskip("libero")
    code = (
        "import os; from vla_rl.sim.libero.stock import import_robosuite; import_robosuite(); "
        f"import robosuite.utils.binding_utils; print(os.environ['{DEVICE_VARIABLE}'])"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "3", DEVICE_VARIABLE: "0"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.split()[-1:] == ["0"], result.stderr


def probe(monkeypatch, backend, results, has_gpu=True, library="libEGL_nvidia.so.0"):
    monkeypatch.setattr(opengl, "choose_backend", lambda: backend)
    monkeypatch.setattr(opengl, "try_backend", results.get)
    monkeypatch.setattr(nvidia, "has_nvidia_gpu", lambda: has_gpu)
    monkeypatch.setattr(info, "find_library", lambda name: library)
    return info.probe_opengl()


def test_a_gpu_is_called_hardware_and_keeps_its_warning(monkeypatch):
    renderer = probe(monkeypatch, "egl", {"egl": H100._replace(warning="No EGL device matches")})
    assert renderer.description == "egl, NVIDIA H100/PCIe/SSE2 (hardware)"
    assert (renderer.software_cause, renderer.warning) == (None, "No EGL device matches")


@pytest.mark.parametrize(
    ("backend", "egl_result", "options", "cause"),
    [
        ("egl", LLVMPIPE, {"library": None}, "NVIDIA_DRIVER_CAPABILITIES=all"),
        ("egl", LLVMPIPE, {}, "10_nvidia.json"),
        ("osmesa", ProbeResult(None, error="got 9."), {}, "(got 9.)"),
        ("osmesa", H100, {}, "MUJOCO_GL=osmesa"),
        ("osmesa", LLVMPIPE, {"has_gpu": False}, "no NVIDIA GPU"),
    ],
)
def test_software_rendering_is_explained(monkeypatch, backend, egl_result, options, cause):
    renderer = probe(monkeypatch, backend, {"egl": egl_result, "osmesa": LLVMPIPE}, **options)
    assert renderer.description == f"{backend}, {LLVMPIPE.gl_renderer} (software, on the CPU)"
    assert cause in renderer.software_cause
    assert renderer.has_nvidia_gpu == options.get("has_gpu", True)


@pytest.mark.slow
def test_the_real_renderer_is_named():
    backend = opengl.choose_backend()
    name = opengl.try_backend(backend).gl_renderer
    assert name not in (None, "", "unnamed")
    assert find_suite("tabletop").renderer_probe()().description.startswith(f"{backend}, {name} (")
    assert "environment's own code" in find_suite("gym:examples.reach:Reach").renderer_probe()().description


@pytest.mark.gpu
def test_egl_knows_this_gpu():
    try:
        backend = opengl.choose_backend()
    except UserError as error:
        pytest.skip(str(error))
    assert backend == "egl"
    opengl.load_backend()
    assert OWN_GPU in egl.list_devices()
    assert info.probe_opengl().description.endswith("(hardware)")
