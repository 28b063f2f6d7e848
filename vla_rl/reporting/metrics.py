"""The metrics that describe an iteration's episodes. The algorithm and the profiler add their own."""

from collections import defaultdict
from statistics import fmean

from vla_rl.rewards.experience import Experience
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.mixture import suite_label
from vla_rl.sim.protocol import Ending, Suite


def episode_metrics(experience: Experience, suite: Suite, success_only: bool) -> dict[str, float]:
    """Describe all that was collected, before any group was left out. Every rank must call it.

    An episode that ended in a fault is no failure, so success rates and rewards leave it out.
    """
    trajectories = experience.trajectories
    counted = []
    rewards = []
    for trajectory, reward in zip(trajectories, experience.rewards, strict=True):
        if trajectory.ending is not Ending.FAULT:
            counted.append(trajectory)
            rewards.append(reward)

    series: dict[str, list[float]] = defaultdict(list)
    if not success_only:
        for reward in rewards:
            for source, value in reward.parts.items():
                series[f"reward/{source}"].append(value)
    for trajectory in counted:
        for key in _success_keys(suite, trajectory.episode.task):
            series[key].append(trajectory.success)
    return {
        "iteration": experience.iteration,
        "success_rate": fmean(trajectory.success for trajectory in counted) if counted else 0.0,
        "reward": fmean(reward.total for reward in rewards) if rewards else 0.0,
        **{key: fmean(values) for key, values in series.items()},
        "episodes": len(trajectories),
        "faults": len(trajectories) - len(counted),
        "env_steps": sum(trajectory.steps for trajectory in trajectories),
        "staleness": experience.staleness(),
    }


def validation_metrics(trajectories: list[Trajectory], suite: Suite) -> dict[str, float]:
    """There is no success rate if every episode ended in a fault."""
    counted = [trajectory for trajectory in trajectories if trajectory.ending is not Ending.FAULT]
    series: dict[str, list[float]] = defaultdict(list)
    for trajectory in counted:
        for key in ("success_rate", *_success_keys(suite, trajectory.episode.task)):
            series[f"validation/{key}"].append(trajectory.success)
    return {key: fmean(values) for key, values in series.items()} | {"validation/episodes": len(counted)}


def _success_keys(suite: Suite, task: int) -> list[str]:
    """Return the metrics that a task counts towards. A benchmark's thousands of variants count by kind."""
    owner, own_number = suite.locate(task)
    own_task = owner.tasks[own_number]
    name = own_task.variant.kind if own_task.variant else own_task.name
    if owner is suite:
        return [f"success/{name}"]
    return [f"suite_success/{suite_label(owner)}", f"success/{suite_label(owner)}/{name}"]
