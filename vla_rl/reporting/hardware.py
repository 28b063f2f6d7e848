"""The lines that name a command's device and renderer, and the warnings of a fallback that makes it very slow."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence

from vla_rl.cluster.hardware import Devices
from vla_rl.cluster.launch import Cluster
from vla_rl.display import Display
from vla_rl.model_files.weights import Weights
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import open_weights
from vla_rl.runtime.ranks import Job, Launch
from vla_rl.sim.protocol import Suite
from vla_rl.sim.rendering.info import RendererInfo

LARGE_MODEL_PARAMETERS = 10**9


def report_hardware(cluster: Cluster, suites: Sequence[Suite], parameters: int, display: Display) -> dict[str, str]:
    """Name, and return, the devices and the suites' renderers, for a model of so many parameters.

    Call it before the first job.
    """
    devices = cluster.devices()
    report_devices(devices, parameters, display)
    hardware = {"device": describe_devices(devices)}
    renderers = [renderer for suite in suites for renderer in cluster.renderers(suite.renderer_probe())]
    if renderers:
        hardware["renderer"] = describe_renderers(renderers)
        display.say(f"Renderer: {hardware['renderer']}")
        warn_of_renderers(renderers, parameters, devices.cpu_was_chosen)
    return hardware


def report_devices(devices: Devices, parameters: int, display: Display) -> None:
    display.say(f"Device: {describe_devices(devices)}")
    warn_of_cpu(devices, parameters)


def reporting_launch(cluster: Cluster, suites: Sequence[Suite], model: Checkpoint | str | None) -> Launch:
    """Return `cluster.run`, with a report before the first job. A command that has nothing to run names no device."""
    reported = False

    def launch(job: Job, display: Display) -> None:
        nonlocal reported
        if not reported:
            reported = True
            checkpoint = Checkpoint.find(model) if isinstance(model, str) else model
            report_hardware(cluster, suites, count_parameters(checkpoint), display)
        cluster.run(job, display)

    return launch


def count_parameters(checkpoint: Checkpoint | None) -> int:
    """Count from the headers of the weight files. Without a checkpoint, a command makes a small policy of its own."""
    if checkpoint is None:
        return 0
    return count_stored_parameters(open_weights(checkpoint.folder))


def count_stored_parameters(weights: Weights) -> int:
    return sum(math.prod(spec.shape) for spec in weights.specs.values())


def describe_devices(devices: Devices) -> str:
    if devices.gpus:
        text = ", ".join(f"{count} x {name}" for name, count in Counter(devices.gpus).items())
    elif devices.processes == 1:
        text = f"CPU, {_count(devices.threads, 'thread')}"
    else:
        text = f"CPU, {devices.processes} processes of {_count(devices.threads, 'thread')}"
    if devices.nodes:
        text += f", on {_count(devices.nodes, 'node')} of the cluster"
    return text


def describe_renderers(renderers: Sequence[RendererInfo]) -> str:
    return "; ".join(dict.fromkeys(renderer.description for renderer in renderers))


def warn_of_cpu(devices: Devices, parameters: int) -> None:
    if devices.fallback_cause and parameters >= LARGE_MODEL_PARAMETERS:
        warnings.warn(
            f"A model of {parameters / 1e9:.1f} billion parameters is about to run on the CPU, which is very slow. "
            f"{devices.fallback_cause} If you mean to use the CPU, set run.device=cpu.",
            stacklevel=1,
        )


def warn_of_renderers(renderers: Sequence[RendererInfo], parameters: int, cpu_was_chosen: bool) -> None:
    """Warn of software rendering beside a GPU, or for a large model that was not put on the CPU on purpose."""
    expects_gpu = parameters >= LARGE_MODEL_PARAMETERS and not cpu_was_chosen
    messages = []
    for renderer in renderers:
        if renderer.software_cause and (renderer.has_nvidia_gpu or expects_gpu):
            messages.append(f"Frames are rendered in software, which is slow. {renderer.software_cause}")
        if renderer.warning:
            messages.append(renderer.warning)
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=1)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
