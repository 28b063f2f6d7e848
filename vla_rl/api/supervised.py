"""Training on stored episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from vla_rl.config.recipes import Overrides, load_config
from vla_rl.config.schema import Config
from vla_rl.display import Display, Terminal
from vla_rl.errors import UserError
from vla_rl.files import Paths, as_paths, expand_home

if TYPE_CHECKING:
    from vla_rl.runtime.ranks import Launch


def sft(
    demos: Paths,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
) -> Path:
    """Start or continue imitating one or more datasets, and return the model's folder."""
    config = load_config(recipe, settings, command="sft")
    folder = expand_home(out)
    display = display or Terminal()
    if not demos:
        raise UserError("Name a dataset of demonstrations.")

    from vla_rl.sft.stages import fine_tune

    with _open_ranks(config, folder) as (config, launch):
        model = fine_tune(config, as_paths(demos), folder, display, launch)
    display.say(f"Report: {folder / 'report.html'}\nModel: {model}")
    return model


def offline(
    datasets: Paths,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    demos: Paths = (),
    display: Display | None = None,
) -> Path:
    """Start or continue improving `policy.path` from stored episodes, and return the merged model's folder."""
    config = load_config(recipe, settings, command="offline")
    folder = expand_home(out)
    if not datasets:
        raise UserError("Name a dataset of the policy's own episodes.")

    from vla_rl.offline.stages import improve

    with _open_ranks(config, folder) as (config, launch):
        improve(config, as_paths(datasets), as_paths(demos), folder, display or Terminal(), launch)
    return folder / "merged"


def train_reward(
    rollouts: str | Path,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
) -> Path:
    """Train a reward model on episodes with outcomes, and return its folder."""
    config = load_config(recipe, settings, command="train-reward")
    folder = expand_home(out)

    from vla_rl.train_reward import train_reward as train_classifier

    with _open_ranks(config, folder) as (config, launch):
        train_classifier(config, Path(rollouts), folder, display or Terminal(), launch)
    return folder


@contextmanager
def _open_ranks(config: Config, out: Path) -> Iterator[tuple[Config, "Launch"]]:
    """Yield the config as it fits this machine, and what runs a job on its ranks."""
    from vla_rl.cluster.launch import Cluster
    from vla_rl.cluster.resources import fit_ranks_to_machine
    from vla_rl.reporting.hardware import reporting_launch
    from vla_rl.runtime.devices import torch_threads

    config = fit_ranks_to_machine(config)
    with torch_threads(config.run.threads), Cluster.without_actors(config, out) as cluster:
        yield config, reporting_launch(cluster, suites=[], model=config.policy.path)
