"""Recording and labelling episodes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vla_rl.config.recipes import Overrides, load_config
from vla_rl.display import Display, Terminal
from vla_rl.files import expand_home


def collect(
    out: str | Path, settings: Overrides = (), *, recipe: str | Path | None = None, display: Display | None = None
) -> Path:
    """Record a dataset from the scripted expert or from a policy, and return its folder."""
    config = load_config(recipe, settings, command="collect")
    folder = expand_home(out)
    display = display or Terminal()

    import torch

    from vla_rl.cluster.hardware import Devices
    from vla_rl.data.collect import CollectSettings
    from vla_rl.data.collect import collect as record_dataset
    from vla_rl.policies.loading import Checkpoint
    from vla_rl.reporting.hardware import count_parameters, report_devices

    if config.demos.source == "policy" and config.policy.path:
        devices = Devices.of_this_machine(config.run.device, torch.get_num_threads())
        report_devices(devices, count_parameters(Checkpoint.find(config.policy.path)), display)
    record_dataset(CollectSettings.from_config(config), folder, display)
    return folder


def label(dataset: str | Path, successes: Iterable[int] = (), failures: Iterable[int] = ()) -> list[dict[str, Any]]:
    """Give episodes of a recording their outcomes, by their numbers. Return a description of each of its episodes."""
    from vla_rl.data.recording.labels import label_episodes

    return label_episodes(expand_home(dataset), set(successes), set(failures))
