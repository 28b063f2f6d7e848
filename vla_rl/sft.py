"""Supervised fine-tuning: a new compact policy from scratch, or adapters on any checkpoint."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vla_rl.checkpoint.export import Exporter
from vla_rl.config.schema import Config
from vla_rl.data.dataset import Dataset
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import make_folder, new_folder, require_new
from vla_rl.learner.supervised.imitation import Imitation
from vla_rl.learner.supervised.loop import SupervisedSettings, fit
from vla_rl.model_files import card
from vla_rl.policies.agent import Agent
from vla_rl.policies.family import FromScratchFamily
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation
from vla_rl.policies.registry import from_scratch_family
from vla_rl.policies.tuning import TuningSettings, make_trainable
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sim.registry import suite_name
from vla_rl.sim.robot import RobotSpec

_UNFINISHED = ".unfinished"


def fine_tune(
    config: Config, demos: Path, out: Path, display: Display, launch: Launch = run_alone, robot: RobotSpec | None = None
) -> None:
    """Without `policy.path`, `out` becomes a new checkpoint. With it, `out` gets `adapter/` and `merged/`.

    `robot` is the one that the demonstrations are of, where a run has just recorded them for a new policy.
    """
    if config.policy.path:
        _adapt(config, demos, out, display, launch)
        display.say(f"Model: {out / 'merged'}")
    else:
        _from_scratch(config, demos, out, display, launch, robot)
        display.say(f"Model: {out}")


def _successes(demos: Path, cameras: tuple[str, ...], config: Config, robot: RobotSpec | None = None) -> Dataset:
    dataset = Dataset.open(demos, cameras, config.demos, robot)
    if not (kept := [one for one in dataset.episodes if one.success]):
        raise UserError(f"Every episode in {demos} is labelled a failure, so there is nothing to imitate.")
    return replace(dataset, episodes=kept)


def _introduce(dataset: Dataset, folder: Path, display: Display) -> None:
    conventions = dataset.write_summary(folder)
    display.say(f"Imitating {len(dataset.episodes)} demonstrations ({conventions}). preview.png shows them as read.")


def _from_scratch(
    config: Config, demos: Path, out: Path, display: Display, launch: Launch, robot: RobotSpec | None
) -> None:
    family = from_scratch_family(config.policy)
    if family is None:
        raise UserError(f"{config.policy.family} cannot start from nothing. Set policy.path.")
    with new_folder(out) as folder:
        dataset = _successes(demos, config.compact.cameras, config, robot)
        _introduce(dataset, folder, display)
        launch(partial(_train_from_scratch, config, family, dataset, folder), display)


def _train_from_scratch(
    config: Config, family: FromScratchFamily, dataset: Dataset, folder: Path, ranks: Ranks, display: Display
) -> None:
    states = np.concatenate([episode.states for episode in dataset.episodes])
    instructions = [episode.instruction for episode in dataset.episodes]
    create_policy = partial(family.create, config.compact, dataset.robot, instructions, states)
    torch.manual_seed(config.run.seed)
    trained = _imitate(Agent(create_policy()), dataset, config, ranks, display)
    if ranks.is_main:
        policy = create_policy()  # the trained one may be sharded
        policy.load_state_dict(trained)
        family.save(policy, folder)


def _adapt(config: Config, demos: Path, out: Path, display: Display, launch: Launch) -> None:
    """`out` is written in place, since the adapter records where `out/start` is."""
    whole_adapter = out / "adapter" / card.FILE  # which is written last
    if (out / _UNFINISHED).exists() and not whole_adapter.exists():  # it was killed
        _empty(out)
    require_new(out)
    base, suite = Checkpoint.trainable(config.policy.path or ""), suite_name(config.env.suite)
    start = Preparation(base, config.policy, suite, config.sft.statistics)
    make_folder(out)
    (out / _UNFINISHED).touch()
    try:
        if start.needed:
            episodes = _successes(demos, (), config.changed("demos", image_keys=None)).episodes
            states = [episode.states for episode in episodes]
            actions = [episode.labels for episode in episodes]
            base = start.write(out / "start", states, actions, config.run.seed)
            display.say(f"Computed the dataset's statistics, for env.suite={suite}.")
        outline = base.meta_model(config.policy, suite)
        dataset = _successes(demos, outline.view.cameras, config)
        outline.check_robot(str(demos), dataset.robot)
        _introduce(dataset, out, display)
        launch(partial(_train_adapter, config, dataset, base, suite, start.new_parts, out.resolve()), display)
    except BaseException:
        if not whole_adapter.exists():  # a whole adapter is hours of work, and can be merged again
            _empty(out)
        raise
    (out / _UNFINISHED).unlink()


def _empty(folder: Path) -> None:
    """Of what `_adapt` writes."""
    for name in ("start", "adapter"):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in ("preview.png", "dataset.json", _UNFINISHED):
        (folder / name).unlink(missing_ok=True)


def _train_adapter(
    config: Config,
    dataset: Dataset,
    base: Checkpoint,
    suite: str,
    untrained: tuple[str, ...],
    out: Path,
    ranks: Ranks,
    display: Display,
) -> None:
    torch.manual_seed(config.run.seed)
    make_trainable(
        policy := base.meta_model(config.policy, suite), TuningSettings.from_config(config), new_parts=untrained
    )
    policy.exploration.requires_grad_(False)  # imitation does not use it
    trained = _imitate(Agent(policy).eval(), dataset, config, ranks, display)
    if ranks.is_main:
        Exporter(base, policy, config.policy, config.lora, suite, None).write(out, trained)


def _imitate(agent: Agent, dataset: Dataset, config: Config, ranks: Ranks, display: Display) -> dict[str, Tensor]:
    trained, loss = fit(
        agent, Imitation(agent, dataset), dataset, SupervisedSettings.from_config(config), ranks, display
    )
    display.say(f"Imitated them to a final loss of {loss:.3f}")
    return {name.removeprefix("policy."): tensor for name, tensor in trained.items()}
