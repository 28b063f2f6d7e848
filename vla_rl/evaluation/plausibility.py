"""Warning of an environment whose score does not mean what it seems to."""

import warnings

from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.pool.base import EnvPool
from vla_rl.sim.probes import Probe, find_problems
from vla_rl.sim.protocol import Ending, Episode


def probe_simulator(pool: EnvPool, episodes: list[Episode], played: list[Trajectory], episodes_per_worker: int) -> None:
    """Probe the task of the first trajectory that the pool, now idle, has played of an evaluation's `episodes`."""
    if not played or any(trajectory.ending is Ending.FAULT for trajectory in played):
        return
    first = played[0].episode
    action = played[0].in_units("robot", pool.suite.robot).actions[0]
    alike = [episode for episode in episodes if (episode.task, episode.seed) == (first.task, first.seed)]
    others = [episode for episode in alike if episode != first]
    probe = Probe([first, *others], pool.view.cameras, action, side_by_side=episodes_per_worker > 1)
    (problems,) = pool.map(find_problems, [probe])
    for problem in problems:
        warnings.warn(f"{pool.suite.name} {problem}", stacklevel=1)


def warn_of_instant_successes(trajectories: list[Trajectory]) -> None:
    long_episodes = [trajectory for trajectory in trajectories if trajectory.episode.max_steps > 1]
    instant = sum(trajectory.success and trajectory.steps == 1 for trajectory in long_episodes)
    if instant > len(trajectories) / 2:  # an easy task has some
        warnings.warn(
            f"{instant} of {len(trajectories)} episodes succeeded at their first step. "
            "Check that the goal does not already hold at the start.",
            stacklevel=1,
        )
