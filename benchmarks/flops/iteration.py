"""Made-up outcomes for an iteration of a recipe, and how many rows its update then runs, padding included."""

import math
from typing import NamedTuple

import numpy as np

from vla_rl.config.schema import Config
from vla_rl.learner.on_policy.targets import count_executed, select_episodes
from vla_rl.learner.row_plan import fixed_pass_sizes, plan_minibatch
from vla_rl.rollout.buffer import ROW
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.run_spec import make_schedule
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.protocol import Ending, Episode, Suite

TASK_CONCENTRATION = 4  # of the beta distribution from which each task's success rate is drawn
SUCCESS_LENGTHS = (0.35, 0.75)  # as shares of the step limit


class Rows(NamedTuple):
    """How many rows are run, by whether their frozen prefix is stored."""

    stored: int
    not_stored: int

    @property
    def total(self) -> int:
        return self.stored + self.not_stored


def draw_lengths(config: Config, suite: Suite, success_rate: float, seed: int) -> dict[Episode, int]:
    """Return the steps of each of an iteration's episodes. A failure runs to its limit."""
    rng = np.random.default_rng(seed)
    tasks = list(range(len(suite.tasks)))
    task_rates = rng.beta(TASK_CONCENTRATION * success_rate, TASK_CONCENTRATION * (1 - success_rate), len(tasks))
    group_size = config.algo.group_size if config.algo.grouped else 1
    lengths = {}
    for episode in make_schedule(config, suite, tasks, group_size).episodes(1):
        succeeds = rng.random() < task_rates[episode.task]
        lengths[episode] = round(episode.max_steps * rng.uniform(*SUCCESS_LENGTHS)) if succeeds else episode.max_steps
    return lengths


def index_rows(config: Config, lengths: dict[Episode, int], chunk: int, stored_chunks: float) -> np.ndarray:
    """Return the buffer's index of the rows that are trained on. Each episode stores its first `stored_chunks`."""
    trajectories = []
    for episode, steps in lengths.items():
        ending = Ending.SUCCESS if steps < episode.max_steps else Ending.TIME_LIMIT
        trajectories.append(Trajectory(episode, ending, steps))
    kept = select_episodes(trajectories, [trajectory.success for trajectory in trajectories], config.algo)
    max_chunks = math.ceil(max(lengths.values()) / chunk)
    episodes, chunks = count_executed(trajectories, kept, chunk, max_chunks).numpy().nonzero()

    holders = np.zeros(len(lengths), int)
    for rank in range(config.learner.ranks):
        holders[Ranks(rank, config.learner.ranks).shard(list(range(len(lengths))))] = rank
    rows = np.zeros(len(episodes), ROW)
    rows["rank"] = holders[episodes]
    rows["has_prefix"] = chunks + 1 <= stored_chunks
    return rows


def split_epoch(rows: np.ndarray, minibatches: int, seed: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(seed).permutation(rows), minibatches)


def rows_run(config: Config, index: np.ndarray, minibatches: list[np.ndarray]) -> Rows:
    """Count what all ranks run for some minibatches, by the learner's own plan."""
    learner = config.learner
    sizes = fixed_pass_sizes(index["has_prefix"], learner.minibatches, learner.ranks, learner.micro_batch)
    counts = {True: 0, False: 0}
    for rows in minibatches:
        for this_pass in plan_minibatch(rows, learner.ranks, sizes):
            is_stored = bool(rows["has_prefix"][this_pass.positions[0][0]])
            counts[is_stored] += this_pass.size * learner.ranks
    return Rows(stored=counts[True], not_stored=counts[False])


def released_rows_run(config: Config, minibatches: list[np.ndarray]) -> Rows:
    """In release 0.1.0, every rank ran as many full micro-batches as the one that held the most rows."""
    learner = config.learner
    passes = sum(math.ceil(np.bincount(rows["rank"]).max() / learner.micro_batch) for rows in minibatches)
    return Rows(stored=passes * learner.micro_batch * learner.ranks, not_stored=0)
