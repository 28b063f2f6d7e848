"""Videos of the episodes whose outcome differs between two evaluations, with both attempts side by side."""

from pathlib import Path
from typing import NamedTuple

from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.frames import FRAMES_FOLDER, frames_path
from vla_rl.evaluation.identity import Settings, env_files, knows_files, recorded_renderer
from vla_rl.evaluation.results import RESULTS_FILE, Results, settings_by_suite
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.video import Clip, Video, failures_first, render_stored_videos, render_videos
from vla_rl.model_files.checksums import checksum_files, name_files
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.protocol import Ending, Suite, Task
from vla_rl.sim.registry import episode_options, find_suite, imports_code, is_real_robot, suite_name, without_renderer
from vla_rl.sim.rendering.opengl import choose_backend
from vla_rl.sim.robot_record import robot_from_json

_NO_FRAMES = "No videos: {} cannot replay episodes, and their frames were not kept, as with eval.videos=0."


class Side(NamedTuple):
    """One of the two evaluations."""

    folder: Path
    results: Results

    def suite_folder(self, name: str) -> Path:
        return next(self.folder / suite["folder"] for suite in self.results["suites"] if suite["suite"] == name)


class _Change(NamedTuple):
    """An episode that succeeded in only one of the two evaluations."""

    before: Trajectory
    after: Trajectory

    @property
    def outcome(self) -> str:
        return "gained" if self.after.success else "lost"


def render_changed_episodes(
    suite: str, first: Side, second: Side, folder: Path, settings: EvalSettings, display: Display
) -> list[Video]:
    """Write up to `eval.videos` videos of one suite in `folder`, or say why there can be none."""
    max_videos = settings.eval.videos
    if not max_videos:
        return []
    if not _ran_same_tasks(suite, first.results, second.results):
        display.say(f"No videos: {suite} was changed between the two evaluations.")
        return []

    sources = (first.suite_folder(suite), second.suite_folder(suite))
    changes = _changed_episodes(*sources)
    if is_real_robot(suite) or any((source / FRAMES_FOLDER).is_dir() for source in sources):
        stored = _stored_videos(suite, changes, sources, second.results, folder)
        return _render_stored(suite, stored[:max_videos], second.results, display)
    if _may_replay(suite, first.results, settings.env, display):
        return _render_changes(suite, second.results, changes[:max_videos], folder, settings, display)
    return []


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


def is_as_evaluated(suite: Suite, results: Results, name: str) -> bool:
    settings = settings_by_suite(results)[name]
    if knows_files(settings) and env_files(settings) != checksum_files(name_files(suite.user_files)):
        return False
    current_names = dict(enumerate(task.name for task in suite.tasks))
    return _task_names(name, results).items() <= current_names.items()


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


def _may_replay(name: str, results: Results, env: schema.Env, display: Display) -> bool:
    """Whether the user's own settings give the suite that was evaluated. A results file does not get to run code."""
    if imports_code(name) and suite_name(env.suite) != name:
        display.say(f"No videos: replaying imports {name}. To allow that, add env.suite={name}.")
        return False
    recorded_options = without_renderer(settings_by_suite(results)[name].get("env", {}))
    if without_renderer(episode_options(name, env)) != recorded_options:
        keys = " ".join(f"env.{key}={value}" for key, value in recorded_options.items())
        display.say(f"No videos: {name} was evaluated with {keys or 'its default options'}. Give the same settings.")
        return False
    return True


def _render_changes(
    name: str, results: Results, changes: list[_Change], folder: Path, settings: EvalSettings, display: Display
) -> list[Video]:
    """Render both attempts at each episode side by side, if the suite of that name can replay them."""
    try:
        suite = find_suite(name, _with_recorded_renderer(settings.env, settings_by_suite(results)[name]))
        if isinstance(suite, MujocoSuite) and suite.uses_opengl:
            choose_backend()
    except UserError as error:  # the figures need no simulator, so results can be compared on any machine
        display.say(f"No videos: {error}")
        return []
    if not is_as_evaluated(suite, results, name):
        display.say(f"No videos: {name} has been changed since it was evaluated.")
        return []
    if not suite.robot.cameras:
        display.say(f"No videos: {name} has no cameras.")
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


def _with_recorded_renderer(env: schema.Env, recorded: Settings) -> schema.Env:
    """Use the renderer that the evaluation used, unless the user names a renderer."""
    if "renderer" in env.model_fields_set or recorded_renderer(recorded) != "cpu":
        return env
    return env.model_copy(update={"renderer": "cpu"})


def _stored_videos(
    name: str, changes: list[_Change], sources: tuple[Path, Path], results: Results, folder: Path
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


def _render_stored(name: str, videos: list[Video], results: Results, display: Display) -> list[Video]:
    if not videos:
        display.say(_NO_FRAMES.format(name))
        return []
    robot = next(suite.get("robot") for suite in results["suites"] if suite["suite"] == name)
    render_stored_videos(videos, robot_from_json(robot, RESULTS_FILE).fps, display)
    return videos
