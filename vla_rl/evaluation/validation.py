"""Evaluating a run on its way, for `eval.every`, from starts that neither training nor the final evaluation uses."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vla_rl.config import schema
from vla_rl.config.limits import MAX_EPISODES
from vla_rl.evaluation.protocols import choose_protocol, episodes_per_task, evaluation_episodes
from vla_rl.policies.loading import Checkpoint
from vla_rl.rollout.collector import Progress
from vla_rl.rollout.rollouts import Rollouts
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.mixture import members_of
from vla_rl.sim.protocol import Episode, EvalProtocol, Suite

_FIRST_STATE = MAX_EPISODES  # `eval.episodes` cannot reach it


@dataclass(frozen=True)
class Validation:
    """The episodes are the same at every iteration and for every `run.seed`, so that their success rates compare."""

    episodes_by_temperature: dict[float, list[Episode]]

    @classmethod
    def plan(cls, config: schema.Config, suite: Suite, tasks: Sequence[int], base: Checkpoint) -> Self:
        """Each suite has the step limits and the temperature of its final evaluation."""
        episodes_by_temperature: dict[float, list[Episode]] = {}
        for member in members_of(suite):
            own_tasks = [task for task in tasks if suite.locate(task)[0] is member]
            statistics_name = suite.statistics_name(own_tasks[0])
            family = base.family(config.policy, statistics_name)
            protocol = choose_protocol(config.eval, member, family, base.meta_model(config.policy, statistics_name))
            temperature = protocol.temperature if config.eval.temperature is None else config.eval.temperature
            episodes = episodes_by_temperature.setdefault(temperature, [])
            for task in own_tasks:
                episodes += validation_episodes(config, suite, task, protocol)
        return cls(episodes_by_temperature)

    def play(self, rollouts: Rollouts, version: int, ranks: Ranks, progress: Progress) -> list[Trajectory]:
        """Return all ranks' episodes with the learner's present weights. Every rank must call it."""
        trajectories = []
        for temperature, episodes in self.episodes_by_temperature.items():
            trajectories += rollouts.evaluate(episodes, temperature, version, progress)
        outcomes = [Trajectory(trajectory.episode, trajectory.ending, trajectory.steps) for trajectory in trajectories]
        return ranks.concatenate(outcomes)


def validation_episodes(config: schema.Config, suite: Suite, task: int, protocol: EvalProtocol) -> list[Episode]:
    """Take later evaluation states where a suite has no end to them, and else draw starts.

    Training draws the first start after seeding, and these are the second, so no seed gives both the same.
    """
    member, own_number = suite.locate(task)
    one_episode = config.eval.model_copy(update={"episodes": 1, "seeds": 1})
    template, *_ = evaluation_episodes(one_episode, member, [own_number], protocol, config.env.max_steps)
    count = config.eval.validation_episodes or episodes_per_task(config.eval, member)

    episodes = []
    for index in range(count):
        if member.init_states is None:
            episode = replace(template, task=task, seed=index, init_state=_FIRST_STATE + index)
        else:
            episode = replace(template, task=task, seed=index, init_state=None, reset_index=1)
        episodes.append(episode)
    return episodes


def warn_of_ignored_eval_settings(config: schema.Config) -> None:
    """Warn of the `eval.*` keys that validation ignores, since it runs on training's simulators and policy."""
    if config.eval.every is None:
        if config.eval.validation_episodes:
            warnings.warn("eval.validation_episodes has no effect without eval.every.", stacklevel=1)
        return
    ignored = []
    if config.evaluation_env != config.env:
        ignored += ["eval.renderer", "eval.perturbed"]
    filters_differ = config.eval.top_k != config.rollout.top_k or config.eval.top_p != config.rollout.top_p
    if filters_differ and config.eval.temperature:
        ignored += ["eval.top_k", "eval.top_p"]
    if config.eval.protocol:
        ignored.append("the policy options and the frame size of eval.protocol")
    if ignored:
        warnings.warn(f"Validation takes training's settings in place of {', '.join(ignored)}.", stacklevel=1)
