"""Comparing two evaluations episode by episode."""

from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.frames import FRAMES_FOLDER, frames_path
from vla_rl.evaluation.results import RESULTS_FILE, read_results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import PairedOutcome, paired
from vla_rl.evaluation.video import Clip, Video, failures_first, render_stored_videos, render_videos
from vla_rl.files import new_folder, write_json
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending, Task
from vla_rl.sim.registry import episode_options, find_suite, imports_code, is_real_robot, suite_name
from vla_rl.sim.robot_record import robot_from_json

FORMAT = 1
_NO_FRAMES = "No videos: {} cannot replay episodes, and their frames were not kept, as with eval.videos=0."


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

    @property
    def outcome(self) -> str:
        return "gained" if self.after.success else "lost"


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
            sources = (first_folders[suite], second_folders[suite])
            changes = _changed_episodes(*sources)
            filmed = changes[: settings.eval.videos]
            if not filmed:
                continue
            if is_real_robot(suite) or any((source / FRAMES_FOLDER).is_dir() for source in sources):
                stored = _stored_videos(suite, changes, sources, second_results, folder / "videos")
                videos += _render_stored(suite, stored[: settings.eval.videos], second_results, display)
            elif _may_replay(suite, first_results, settings.env, display):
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
        if is_real_robot(task["suite"]):  # its tasks are whatever the robot said
            rules[f"the name of {task['suite']} task {task['task']}"] = task["name"]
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
        display.say(_NO_FRAMES.format(name))
        return []

    videos = []
    for change in changes:
        left = Clip.of(change.before, suite, "A: ")
        right = Clip.of(change.after, suite, "B: ")
        videos.append(Video.of(folder, suite, change.after.episode, change.outcome, left, right))
    render_videos(suite, videos, settings.pool, display)
    return videos


def _stored_videos(
    name: str, changes: list[_Change], sources: tuple[Path, Path], results: dict[str, Any], folder: Path
) -> list[Video]:
    """Describe a video of each episode whose frames both evaluations kept. The suite is not loaded."""
    tasks = {}
    for task in results["tasks"]:
        if task["suite"] == name:
            tasks[task["task"]] = Task(task["name"], task["instruction"], task["max_steps"])

    videos = []
    for change in changes:
        episode = change.after.episode
        before_frames, after_frames = (frames_path(source, episode) for source in sources)
        if before_frames.exists() and after_frames.exists():
            left = Clip.stored(change.before, before_frames, "A: ")
            right = Clip.stored(change.after, after_frames, "B: ")
            videos.append(Video.of_task(folder, name, tasks[episode.task], episode, change.outcome, left, right))
    return videos


def _render_stored(name: str, videos: list[Video], results: dict[str, Any], display: Display) -> list[Video]:
    if not videos:
        display.say(_NO_FRAMES.format(name))
        return []
    robot = next(suite["robot"] for suite in results["suites"] if suite["suite"] == name)
    render_stored_videos(videos, robot_from_json(robot, RESULTS_FILE).fps, display)
    return videos
