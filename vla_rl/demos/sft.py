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
from vla_rl.demos.dataset import Dataset, Window
from vla_rl.demos.start import Start
from vla_rl.demos.supervised import Observer, fit
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import make_folder, new_folder, require_new
from vla_rl.policies import card
from vla_rl.policies.agent import Agent
from vla_rl.policies.compact.policy import CompactConfig, CompactPolicy, split_words
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.source import refuse_options
from vla_rl.policies.tuning import make_trainable
from vla_rl.ranks import Launch, Ranks, run_alone
from vla_rl.sim.suites import suite_name

_UNFINISHED = ".unfinished"
# So that a joint that hardly moved is not magnified.
_SMALLEST_STATE_SCALE = np.array([0.02] * 3 + [0.3] * 3 + [0.01] * 2)


def fine_tune(config: Config, demos: Path, out: Path, display: Display, launch: Launch = run_alone) -> None:
    """Without `policy.path`, `out` becomes a compact checkpoint. With it, `out` gets `adapter/` and `merged/`."""
    (_adapt if config.policy.path else _from_nothing)(config, demos, out, display, launch)
    display.say(f"Model: {out / 'merged' if config.policy.path else out}")


def _successes(demos: Path, cameras: tuple[str, ...], config: Config) -> Dataset:
    dataset = Dataset.open(demos, cameras, config.demos)
    if not (kept := [one for one in dataset.recordings if one.success]):
        raise UserError(f"Every episode in {demos} is labelled a failure, so there is nothing to imitate.")
    return replace(dataset, recordings=kept)


def _introduce(dataset: Dataset, folder: Path, display: Display) -> None:
    conventions = dataset.describe(folder)
    display.say(f"Imitating {len(dataset.recordings)} demonstrations ({conventions}). preview.png shows them as read.")


def _from_nothing(config: Config, demos: Path, out: Path, display: Display, launch: Launch) -> None:
    if config.policy.family not in (None, "compact"):
        raise UserError(f"Only a compact policy can start from nothing. Set policy.path for {config.policy.family}.")
    refuse_options(config.policy, "a new compact policy")
    with new_folder(out) as folder:
        _introduce(dataset := _successes(demos, config.compact.cameras, config), folder, display)
        launch(partial(_train_compact, config, dataset, folder), display)


def _train_compact(config: Config, dataset: Dataset, folder: Path, ranks: Ranks, display: Display) -> None:
    states = np.concatenate([one.states for one in dataset.recordings])
    smallest = _SMALLEST_STATE_SCALE if states.shape[1] == len(_SMALLEST_STATE_SCALE) else 0.01
    settings = CompactConfig(
        action_size=dataset.recordings[0].labels.shape[1],
        vocabulary=tuple(sorted({word for one in dataset.recordings for word in split_words(one.instruction)})),
        state_mean=states.mean(0).tolist(),
        state_scale=np.maximum(states.std(0), smallest).tolist(),
        **config.compact.model_dump(),
    )
    torch.manual_seed(config.run.seed)
    trained = _imitate(Agent(CompactPolicy(settings)), dataset, config, ranks, display)
    if ranks.first:
        (policy := CompactPolicy(settings)).load_state_dict(trained)
        policy.save(folder)


def _adapt(config: Config, demos: Path, out: Path, display: Display, launch: Launch) -> None:
    """`out` is written in place, since the adapter records where `out/start` is."""
    whole_adapter = out / "adapter" / card.FILE  # which is written last
    if (out / _UNFINISHED).exists() and not whole_adapter.exists():  # it was killed
        _empty(out)
    require_new(out)
    base, suite = Checkpoint.trainable(config.policy.path or ""), suite_name(config.env.suite)
    start = Start(base, config, suite)
    make_folder(out)
    (out / _UNFINISHED).touch()
    try:
        if start.needed:
            base = start.write(out / "start", _successes(demos, (), config.changed("demos", image_keys=None)))
            display.say(f"Computed the dataset's statistics, for env.suite={suite}.")
        outline = base.outline(config.policy, suite)
        dataset = _successes(demos, outline.view.cameras, config)
        outline.check_fits(str(demos), dataset.recordings[0].labels.shape[1], dataset.recordings[0].states.shape[1])
        _introduce(dataset, out, display)
        launch(partial(_train_adapter, config, dataset, base, suite, start.untrained, out.resolve()), display)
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
    make_trainable(policy := base.outline(config.policy, suite), config, untrained=untrained)
    policy.exploration.requires_grad_(False)  # imitation does not use it
    trained = _imitate(Agent(policy).eval(), dataset, config, ranks, display)
    if ranks.first:
        Exporter(base, policy, config, suite, None).write(out, trained)


def _imitate(agent: Agent, dataset: Dataset, config: Config, ranks: Ranks, display: Display) -> dict[str, Tensor]:
    trained, loss = fit(agent, _Imitation(agent, dataset), dataset, config, ranks, display)
    display.say(f"Imitated them to a final loss of {loss:.3f}")
    return {name.removeprefix("policy."): tensor for name, tensor in trained.items()}


class _Imitation:
    """Every step of every demonstration starts a chunk. One that runs past the end repeats the last action."""

    label = "Imitating"

    def __init__(self, agent: Agent, dataset: Dataset) -> None:
        self._agent, self._observe = agent, Observer(agent.policy, dataset)

    def draw(self, window: Window, count: int, rng: np.random.Generator) -> np.ndarray:
        firsts = np.cumsum([0, *(len(one.labels) for one, _ in window)])
        drawn = rng.choice(firsts[-1], count)
        places = np.searchsorted(firsts, drawn, side="right") - 1
        return np.stack([places, drawn - firsts[places]], axis=1)

    def losses(self, window: Window, examples: np.ndarray) -> Tensor:
        ahead = np.arange(self._agent.policy.horizon)
        actions = np.array([window[at][0].labels.take(step + ahead, axis=0, mode="clip") for at, step in examples])
        return self._agent.imitate(self._observe(window, examples), actions).mean(1)
