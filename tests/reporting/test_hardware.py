"""A command names its device and renderer, and a large model's fallback is warned of. The GPUs are stand-ins."""

import re
import warnings
from dataclasses import replace

import pytest
import torch

from tests.support import words
from vla_rl import UserError, load_policy
from vla_rl.cluster.hardware import Devices
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.recipes import load_config
from vla_rl.doctor.checks import check_devices
from vla_rl.doctor.context import CheckContext
from vla_rl.policies.loading import Checkpoint
from vla_rl.reporting import hardware
from vla_rl.runtime import nvidia
from vla_rl.runtime.cuda_support import CudaSupport, explain_missing_gpu
from vla_rl.serving.server import Server
from vla_rl.sim.rendering.info import RendererInfo

LARGE = 7 * 10**9
SMALL = 10**6
SOFTWARE = RendererInfo("egl, llvmpipe (software, on the CPU)", software_cause="The library is missing.")
SHORT = words(
    run__iterations=1, sft__steps=1, demos__episodes=1, rollout__episodes=2, eval__episodes=1, eval__videos=0,
    env__workers=1, env__max_steps=60,
)  # fmt: skip


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """A machine with a GPU whose driver is too old for torch."""
    version_file = tmp_path / "version"
    version_file.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024")
    monkeypatch.setattr(nvidia, "_DRIVER_VERSION_FILE", version_file)
    monkeypatch.setattr(nvidia, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments)
    return [str(warning.message) for warning in caught]


def test_each_cause_of_a_missing_gpu_is_told_apart(old_driver, monkeypatch):
    assert "CUDA 13.0, which needs driver 580 or newer, and the driver is 550.54.15" in explain_missing_gpu()
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "NVIDIA_DRIVER_CAPABILITIES" in explain_missing_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in explain_missing_gpu()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in explain_missing_gpu()
    monkeypatch.setattr(nvidia, "has_nvidia_gpu", lambda: False)
    assert "is loaded, but no GPU is visible" in explain_missing_gpu()
    monkeypatch.setattr(nvidia, "driver_version", lambda: None)
    assert "No NVIDIA GPU was found" in explain_missing_gpu()


@pytest.mark.parametrize(("device", "parameters", "count"), [("auto", LARGE, 1), ("auto", SMALL, 0), ("cpu", LARGE, 0)])
def test_only_a_large_models_fallback_is_warned_of(old_driver, device, parameters, count):
    devices = Devices.of_this_machine(device, threads=3)
    assert hardware.describe_devices(devices) == "CPU, 3 threads"
    assert len(warnings_of(hardware.warn_of_cpu, devices, parameters)) == count


def test_the_gpus_in_use_are_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["H100", "H100", "T4"].__getitem__)
    devices = Devices.of_this_machine("auto", None, processes=2)
    assert hardware.describe_devices(devices) == "2 x H100"
    assert not warnings_of(hardware.warn_of_cpu, devices, LARGE)


def test_on_a_cluster_the_ranks_nodes_count(old_driver):
    settings = ClusterSettings.from_config(load_config(None, ["cluster.address=auto"]))
    with_gpus = [CudaSupport(node, gpu, True, None) for node, gpu in (("a", "H100"), ("a", "H100"), ("b", "A100"))]
    devices = Devices.of_cluster(settings, with_gpus, uses_gpus=True, threads=1)
    assert hardware.describe_devices(devices) == "2 x H100, 1 x A100, on 2 nodes of the cluster"
    assert not warnings_of(hardware.warn_of_cpu, devices, LARGE)

    devices = Devices.of_cluster(settings, with_gpus, uses_gpus=False, threads=1)
    assert "Ray lists no GPU, though a has one" in devices.fallback_cause
    with pytest.raises(UserError, match=r"on c that torch cannot use\. Update the driver"):
        Devices.of_cluster(settings, [CudaSupport("c", None, True, "Update the driver.")], uses_gpus=True, threads=1)


@pytest.mark.parametrize(
    ("has_gpu", "parameters", "cpu_was_chosen", "count"),
    [(True, SMALL, True, 1), (False, LARGE, False, 1), (False, LARGE, True, 0), (False, SMALL, False, 0)],
)
def test_software_rendering_is_warned_of_once(has_gpu, parameters, cpu_was_chosen, count):
    renderers = [replace(SOFTWARE, has_nvidia_gpu=has_gpu)] * 8
    expected = ["Frames are rendered in software, which is slow. The library is missing."] * count
    assert warnings_of(hardware.warn_of_renderers, renderers, parameters, cpu_was_chosen) == expected


def test_one_ranks_other_egl_device_is_warned_of():
    renderers = [RendererInfo("egl"), RendererInfo("egl", warning="No EGL device matches.")]
    assert warnings_of(hardware.warn_of_renderers, renderers, SMALL, False) == ["No EGL device matches."]


def test_the_files_give_the_models_size(checkpoints):
    parameters = sum(tensor.numel() for tensor in load_policy(checkpoints / "compact").state_dict().values())
    assert hardware.count_parameters(Checkpoint.find(checkpoints / "compact")) == parameters


@pytest.mark.slow
def test_the_doctor_warns_from_the_published_size(old_driver, tmp_path):
    config = load_config("libero_oft_grpo_1gpu")
    with pytest.warns(UserWarning, match=r"7\.\d billion parameters .* needs driver 580"):
        finding = check_devices(CheckContext(config, tmp_path, tmp_path))
    assert finding.startswith("CPU, 1 thread; ")


@pytest.mark.slow
def test_every_command_names_its_hardware_and_warns(old_driver, cli, tmp_path, monkeypatch):
    async def stop_at_once(server):
        pass

    monkeypatch.setattr(Server, "run_until_stopped", stop_at_once)
    monkeypatch.setattr("vla_rl.sim.protocol.probe_opengl", lambda: replace(SOFTWARE, has_nvidia_gpu=True))
    run = tmp_path / "run"
    with pytest.warns(UserWarning, match="rendered in software") as caught:
        printed = cli("train", *SHORT, run__dir=run)
    assert printed.splitlines()[1:3] == ["Device: CPU, 1 thread", f"Renderer: {SOFTWARE.description}"]
    assert not [warning for warning in caught if "billion" in str(warning.message)]

    monkeypatch.setattr(hardware, "LARGE_MODEL_PARAMETERS", 1000)
    base = f"policy.path={run / 'base'}"
    from_policy = words(demos__source="policy", demos__keep="all", demos__episodes=1, env__tasks="[0]")
    commands = [
        (True, "train", *SHORT, base, f"run.dir={tmp_path / 'again'}"),
        (True, "doctor", *SHORT, base, f"run.dir={tmp_path / 'planned'}"),
        (True, "eval", run / "base", "env.tasks=[0]", "eval.episodes=1", "eval.videos=0", "--out", tmp_path / "eval"),
        (False, "sft", run / "demos", base, "sft.steps=1", "--out", tmp_path / "sft"),
        (False, "collect", base, *from_policy, "--out", tmp_path / "collected"),
        (False, "serve", run / "base"),
    ]
    for renders, *command in commands:
        with pytest.warns(UserWarning, match="about to run on the CPU.* needs driver 580") as caught:
            printed = cli(*command)
        assert re.search(r"(Device:|devices) +CPU, 1 thread", printed), command
        assert (SOFTWARE.description in printed) == renders, command
        assert "Videos:" not in printed, command
        assert any("rendered in software" in str(warning.message) for warning in caught) == renders, command
