"""Comparing two evaluations episode by episode."""

from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.results import read_results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import PairedOutcome, paired
from vla_rl.evaluation.video import Clip, Video, failures_first, render_videos
from vla_rl.files import new_folder, write_json
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending
from vla_rl.sim.registry import episode_options, find_suite, imports_code, suite_name

FORMAT = 1


class _EpisodeKey(NamedTuple):
    """The fields of a record in `results.json` that identify its episode."""

    suite: str
    task: int
    init_state: int
    seed: int
    reset_index: int


class _Change(NamedTuple):
    """An episode that succeeded in only one of the two evaluations."""

    before: Trajectory
    after: Trajectory


def compare(first: Path, second: Path, out: Path, settings: EvalSettings, display: Display) -> dict[str, Any]:
    """Write and return how the second evaluation differs from the first, on the episodes that both ran."""
    first_results = read_results(first)
    second_results = read_results(second)
    _require_same_rules(first_results, second_results)

    first_outcomes = _outcomes(first_results)
    second_outcomes = _outcomes(second_results)
    pairs = _pair_outcomes(first_outcomes, second_outcomes)
    if not pairs:
        raise UserError(f"{first} and {second} have no episode in common. Evaluate both on the same suite and tasks.")
    task_comparisons = _compare_tasks(first_results["tasks"], pairs)

    with new_folder(out) as folder:
        first_folders = _suite_folders(first, first_results)
        second_folders = _suite_folders(second, second_results)
        videos = []
        for suite in dict.fromkeys(task["suite"] for task in task_comparisons):
            changes = _changed_episodes(first_folders[suite], second_folders[suite])
            filmed = changes[: settings.eval.videos]
            if filmed and _may_replay(suite, first_results, settings.env, display):
                videos += _render_changes(suite, filmed, folder / "videos", settings, display)

        comparison = {
            "format": FORMAT,
            "checkpoints": [first_results["checkpoint"], second_results["checkpoint"]],
            "protocol": first_results["protocol"],
            **paired(list(pairs.values())),
            "unpaired": len(first_outcomes) + len(second_outcomes) - 2 * len(pairs),
            "tasks": task_comparisons,
            "videos": [
                {"file": str(video.path.relative_to(folder)), "instruction": video.instruction} for video in videos
            ],
        }
        write_json(folder / "comparison.json", comparison)
    return comparison


def _require_same_rules(first_results: dict[str, Any], second_results: dict[str, Any]) -> None:
    second_rules = _rules(second_results)
    for rule, value in _rules(first_results).items():
        if rule in second_rules and second_rules[rule] != value:
            raise UserError(
                f"The evaluations differ in {rule}: {value} and {second_rules[rule]}. Run both under one protocol."
            )


def _rules(results: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that two evaluations must share, under the names that an error message gives them."""
    rules = {"protocol": results["protocol"]}
    for key in ("temperature", "top_k", "top_p", "env"):
        for suite in results["suites"]:
            rules[f"the {key} on {suite['suite']}"] = suite["settings"].get(key)
    for task in results["tasks"]:
        rules[f"the step limit of {task['suite']} task {task['task']}"] = task["max_steps"]
    return rules


def _outcomes(results: dict[str, Any]) -> dict[_EpisodeKey, bool]:
    """Return whether each episode succeeded."""
    outcomes = {}
    for record in results["records"]:
        key = _EpisodeKey(record["suite"], record["task"], record["init_state"], record["seed"], record["reset_index"])
        outcomes[key] = record["success"]
    return outcomes


def _pair_outcomes(first: dict[_EpisodeKey, bool], second: dict[_EpisodeKey, bool]) -> dict[_EpisodeKey, PairedOutcome]:
    pairs = {}
    for key in first:
        if key in second:
            start = (key.suite, key.task, key.init_state)
            pairs[key] = PairedOutcome(start, first[key], second[key])
    return pairs


def _compare_tasks(tasks: list[dict[str, Any]], pairs: dict[_EpisodeKey, PairedOutcome]) -> list[dict[str, Any]]:
    """Return the paired test of each task that has episodes in both evaluations."""
    comparisons = []
    for task in tasks:
        task_pairs = [pair for key, pair in pairs.items() if key.suite == task["suite"] and key.task == task["task"]]
        if task_pairs:
            identity = {"suite": task["suite"], "task": task["task"], "instruction": task["instruction"]}
            comparisons.append(identity | paired(task_pairs))
    return comparisons


def _suite_folders(root: Path, results: dict[str, Any]) -> dict[str, Path]:
    return {suite["suite"]: root / suite["folder"] for suite in results["suites"]}


def _changed_episodes(first: Path, second: Path) -> list[_Change]:
    """Return the episodes of one suite whose outcome changed, with the losses first."""
    first_trajectories = EpisodeLog(first).read()
    second_trajectories = EpisodeLog(second).read()
    # The logs are in the order in which episodes finished. Sorting makes the choice of videos repeatable.
    shared_episodes = sorted(second_trajectories.keys() & first_trajectories.keys(), key=repr)

    changes = []
    for after in failures_first([second_trajectories[episode] for episode in shared_episodes]):
        before = first_trajectories[after.episode]
        if before.success != after.success and Ending.FAULT not in (before.ending, after.ending):
            changes.append(_Change(before, after))
    return changes


def _may_replay(name: str, results: dict[str, Any], env: schema.Env, display: Display) -> bool:
    """Whether the user's own settings give the suite that was evaluated. A results file does not get to run code."""
    if imports_code(name) and suite_name(env.suite) != name:
        display.say(f"No videos: replaying imports {name}. To allow that, add env.suite={name}.")
        return False
    recorded_settings = next(suite["settings"] for suite in results["suites"] if suite["suite"] == name)
    recorded_options = recorded_settings.get("env", {})
    if episode_options(name, env) != recorded_options:
        keys = " ".join(f"env.{key}={value}" for key, value in recorded_options.items())
        display.say(f"No videos: {name} was evaluated with {keys or 'its default options'}. Give the same settings.")
        return False
    return True


def _render_changes(
    name: str, changes: list[_Change], folder: Path, settings: EvalSettings, display: Display
) -> list[Video]:
    """Render both attempts at each episode side by side, if the suite of that name can replay them."""
    suite = find_suite(name, settings.env)
    if not suite.capabilities.replay:
        return []

    videos = []
    for before, after in changes:
        outcome = "gained" if after.success else "lost"
        left = Clip.of(before, suite, "A: ")
        right = Clip.of(after, suite, "B: ")
        videos.append(Video.of(folder, suite, after.episode, outcome, left, right))
    render_videos(suite, videos, settings.pool, display)
    return videos
