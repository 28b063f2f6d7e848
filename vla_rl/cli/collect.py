"""Record episodes from the scripted expert or from a policy, as LIBERO HDF5 or as a LeRobot dataset."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out, add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    add_settings(parser)
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    recipe, overrides = split_settings(arguments.settings)
    config = load_config(recipe, overrides, command="collect")

    import torch

    from vla_rl.cluster.hardware import Devices
    from vla_rl.data.collect import CollectSettings, collect
    from vla_rl.display import Terminal
    from vla_rl.policies.loading import Checkpoint
    from vla_rl.reporting.hardware import count_parameters, report_devices

    display = Terminal()
    if config.demos.source == "policy" and config.policy.path:
        devices = Devices.of_this_machine(config.run.device, torch.get_num_threads())
        parameters = count_parameters(Checkpoint.find(config.policy.path))
        report_devices(devices, parameters, display)
    collect(CollectSettings.from_config(config), arguments.out, display)
