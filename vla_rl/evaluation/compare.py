"""Comparing two evaluations episode by episode."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.differences import describe_differences, require_same_rules
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.frames import FRAMES_FOLDER, frames_path
from vla_rl.evaluation.identity import env_files, is_same_suite, knows_files
from vla_rl.evaluation.results import RESULTS_FILE, Results, read_results, settings_by_suite, tasks_by_name
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import PairedOutcome, paired
from vla_rl.evaluation.video import Clip, Video, failures_first, render_stored_videos, render_videos
from vla_rl.files import write_json
from vla_rl.model_files.checksums import checksum_files, name_files
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending, Suite, Task
from vla_rl.sim.registry import episode_options, find_suite, imports_code, is_real_robot, suite_name
from vla_rl.sim.robot_record import robot_from_json

FORMAT = 2
_NO_FRAMES = "No videos: {} cannot replay episodes, and their frames were not kept, as with eval.videos=0."


class _EpisodeKey(NamedTuple):
    """What identifies an episode in both evaluations."""

    suite: str
    task: str  # its name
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


def compare(first: Path, second: Path, folder: Path, settings: EvalSettings, display: Display) -> dict[str, Any]:
    """Write in `folder`, and return, how the second evaluation differs from the first on the episodes that both ran."""
    second_results = read_results(second)
    first_results = _with_moved_suites(read_results(first), second_results)
    require_same_rules(first_results, second_results)

    first_outcomes = _outcomes(first_results)
    second_outcomes = _outcomes(second_results)
    pairs = _pair_outcomes(first_outcomes, second_outcomes)
    if not pairs:
        raise UserError(f"{first} and {second} have no episode in common. Evaluate both on the same suite and tasks.")
    task_comparisons = _compare_tasks(first_results, pairs)
    differences = describe_differences(first_results, second_results)
    for difference in differences:
        warnings.warn(difference, stacklevel=1)

    first_folders = _suite_folders(first, first_results)
    second_folders = _suite_folders(second, second_results)
    videos = []
    changed_suites = [task["suite"] for task in task_comparisons if task["gained"] or task["lost"]]
    for suite in dict.fromkeys(changed_suites if settings.eval.videos else []):
        if not _ran_same_tasks(suite, first_results, second_results):
            display.say(f"No videos: {suite} was changed between the two evaluations.")
            continue
        sources = (first_folders[suite], second_folders[suite])
        changes = _changed_episodes(*sources)
        if is_real_robot(suite) or any((source / FRAMES_FOLDER).is_dir() for source in sources):
            stored = _stored_videos(suite, changes, sources, second_results, folder / "videos")
            videos += _render_stored(suite, stored[: settings.eval.videos], second_results, display)
        elif _may_replay(suite, first_results, settings.env, display):
            filmed = changes[: settings.eval.videos]
            videos += _render_changes(suite, second_results, filmed, folder / "videos", settings, display)

    comparison = {
        "format": FORMAT,
        "checkpoints": [first_results["checkpoint"], second_results["checkpoint"]],
        "protocol": first_results["protocol"],
        **paired(list(pairs.values())),
        "unpaired": len(first_outcomes) + len(second_outcomes) - 2 * len(pairs),
        "differences": differences,
        "tasks": task_comparisons,
        "videos": [{"file": str(video.path.relative_to(folder)), "instruction": video.instruction} for video in videos],
    }
    write_json(folder / "comparison.json", comparison)
    return comparison


def _with_moved_suites(results: Results, other: Results) -> Results:
    """Give each suite the name that it has in the other results, where its files were only moved."""
    own_suites = settings_by_suite(results)
    other_suites = settings_by_suite(other)
    new_names = {}
    for name in own_suites.keys() - other_suites.keys():
        for other_name in other_suites.keys() - own_suites.keys():
            if is_same_suite(own_suites[name], other_suites[other_name]):
                new_names[name] = other_name
    renamed = {}
    for key in ("suites", "tasks", "records"):
        renamed[key] = [row | {"suite": new_names.get(row["suite"], row["suite"])} for row in results[key]]
    return results | renamed


def _outcomes(results: Results) -> dict[_EpisodeKey, bool]:
    """Return whether each episode succeeded."""
    task_names = {(suite, task["task"]): name for (suite, name), task in tasks_by_name(results).items()}
    outcomes = {}
    for record in results["records"]:
        task = task_names[record["suite"], record["task"]]
        key = _EpisodeKey(record["suite"], task, record["init_state"], record["seed"], record["reset_index"])
        outcomes[key] = record["success"]
    return outcomes


def _pair_outcomes(first: dict[_EpisodeKey, bool], second: dict[_EpisodeKey, bool]) -> dict[_EpisodeKey, PairedOutcome]:
    pairs = {}
    for key in first:
        if key in second:
            start = (key.suite, key.task, key.init_state)
            pairs[key] = PairedOutcome(start, first[key], second[key])
    return pairs


def _compare_tasks(results: Results, pairs: dict[_EpisodeKey, PairedOutcome]) -> list[dict[str, Any]]:
    """Return the paired test of each task that has episodes in both evaluations."""
    pairs_by_task = defaultdict(list)
    for key, pair in pairs.items():
        pairs_by_task[key.suite, key.task].append(pair)
    comparisons = []
    for suite_and_name, task in tasks_by_name(results).items():
        if suite_and_name in pairs_by_task:
            identity = {key: task[key] for key in ("suite", "task", "name", "instruction")}
            comparisons.append(identity | paired(pairs_by_task[suite_and_name]))
    return comparisons


def _task_names(suite: str, results: Results) -> dict[int, str]:
    return {task["task"]: task["name"] for task in results["tasks"] if task["suite"] == suite}


def _ran_same_tasks(suite: str, first: Results, second: Results) -> bool:
    """Whether a task's number and its files were the same in both, as a video of both attempts needs."""
    first_settings = settings_by_suite(first)[suite]
    second_settings = settings_by_suite(second)[suite]
    both_know_files = knows_files(first_settings) and knows_files(second_settings)
    if both_know_files and env_files(first_settings) != env_files(second_settings):
        return False
    second_names = _task_names(suite, second)
    return all(second_names.get(number, name) == name for number, name in _task_names(suite, first).items())


def _is_as_evaluated(suite: Suite, results: Results, name: str) -> bool:
    settings = settings_by_suite(results)[name]
    if knows_files(settings) and env_files(settings) != checksum_files(name_files(suite.user_files)):
        return False
    current_names = dict(enumerate(task.name for task in suite.tasks))
    return _task_names(name, results).items() <= current_names.items()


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
    recorded_options = settings_by_suite(results)[name].get("env", {})
    if episode_options(name, env) != recorded_options:
        keys = " ".join(f"env.{key}={value}" for key, value in recorded_options.items())
        display.say(f"No videos: {name} was evaluated with {keys or 'its default options'}. Give the same settings.")
        return False
    return True


def _render_changes(
    name: str, results: Results, changes: list[_Change], folder: Path, settings: EvalSettings, display: Display
) -> list[Video]:
    """Render both attempts at each episode side by side, if the suite of that name can replay them."""
    try:
        suite = find_suite(name, settings.env)
    except UserError as error:  # the figures need no simulator, so results can be compared on any machine
        display.say(f"No videos: {error}")
        return []
    if not _is_as_evaluated(suite, results, name):
        display.say(f"No videos: {name} has been changed since it was evaluated.")
        return []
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
    robot = next(suite.get("robot") for suite in results["suites"] if suite["suite"] == name)
    render_stored_videos(videos, robot_from_json(robot, RESULTS_FILE).fps, display)
    return videos
