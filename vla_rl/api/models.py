"""Merging, publishing and serving a checkpoint."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vla_rl.config.recipes import Overrides, load_config
from vla_rl.display import Display, Terminal
from vla_rl.errors import UserError
from vla_rl.files import Paths, as_paths, expand_home


def merge(
    adapter: str | Path,
    out: str | Path,
    base: str | Path | None = None,
    *,
    force: bool = False,
    display: Display | None = None,
) -> float:
    """Write a full checkpoint, and return the share of the adapter's effect that was lost to rounding."""
    from vla_rl.checkpoint.merge import merge as merge_adapter

    base_name = str(base) if base else None
    return merge_adapter(adapter, expand_home(out), base_name, force, display or Terminal())


def publish(
    checkpoint: str | Path,
    out: str | Path | None = None,
    settings: Overrides = (),
    *,
    evaluations: Paths = (),
    hub: str | None = None,
    public: bool = False,
    replace: bool = False,
    display: Display | None = None,
) -> Path | str:
    """Write a self-contained model with its card in `out`, upload it as `hub`, or both. Return `out`, or the URL.

    `evaluations` are folders that `evaluate` wrote. By default, the card has those of the checkpoint's own run.
    """
    config = load_config(None, settings, command="publish")
    display = display or Terminal()
    if out is None and hub is None:
        raise UserError("Name a folder with --out, a repository with --hub OWNER/NAME, or both.")
    if hub is None and (public or replace):
        raise UserError("--public and --replace are about the upload. Name a repository with --hub OWNER/NAME.")

    from vla_rl.publishing.folder import write_published
    from vla_rl.publishing.source import PublishedSource
    from vla_rl.publishing.upload import Repository

    source = PublishedSource.find(checkpoint, config.policy, [expand_home(path) for path in as_paths(evaluations)])
    repository = Repository(hub, public, replace) if hub is not None else None
    with ExitStack() as stack:
        if out is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vla-rl-publish-")), "model")
        else:
            folder = expand_home(out)
        write_published(source, folder, hub, display)
        if out is not None:
            display.say(f"Model: {folder}\nCard:  {folder / 'README.md'}")
        url = repository.upload(folder, display) if repository else ""
    return url if out is None else folder


def serve(
    checkpoint: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
    **options: Any,
) -> None:
    """Serve a policy until the process is interrupted. `options` are the command's flags, as in `port=8000`."""
    config = load_config(recipe, settings, command="serve")
    display = display or Terminal()

    import asyncio

    from vla_rl.cluster.hardware import Devices
    from vla_rl.network.admission import API_KEY_VARIABLE
    from vla_rl.reporting.hardware import count_stored_parameters, report_devices
    from vla_rl.runtime.devices import torch_threads
    from vla_rl.serving.model import ServedPolicy
    from vla_rl.serving.server import Server, ServerSettings

    if options.get("record") is not None:
        options["record"] = expand_home(options["record"])
    server_settings = ServerSettings(api_key=os.environ.get(API_KEY_VARIABLE), **options)
    server_settings.check()  # before loading the model, which can take minutes

    with torch_threads(config.run.threads):
        suite = config.env.suite if "suite" in config.env.model_fields_set else None
        model = ServedPolicy(str(checkpoint), config.policy, suite, config.run.device)
        if server_settings.simulator_actions:
            model.find_action_bounds(config.env)
        parameters = count_stored_parameters(model.policy.weights)
        report_devices(Devices.of_this_machine(config.run.device, config.run.threads), parameters, display)
        asyncio.run(Server(model, server_settings, display).run_until_stopped())
