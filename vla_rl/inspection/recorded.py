"""Reading one episode back, from an evaluation or from a dataset."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from vla_rl.config.recipes import Overrides, load_config, override_keys
from vla_rl.config.schema import Config
from vla_rl.data import sources
from vla_rl.data.dataset import Dataset
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.comparison_videos import is_as_evaluated
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.frames import FRAMES_FOLDER, frames_path, read_frames
from vla_rl.evaluation.repeat import trusted_keys
from vla_rl.evaluation.results import RESULTS_FILE, Results, read_results
from vla_rl.evaluation.video import IMAGE_SIZE, Clip, replay_cameras
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.progress import FAILURE_DESCRIPTIONS
from vla_rl.sim.protocol import View
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.robot_record import robot_from_json

MAX_STEPS = 5000  # every frame is held in memory


@dataclass(frozen=True)
class EpisodeRecord:
    title: str
    instruction: str
    robot: RobotSpec
    actions: np.ndarray  # [steps, action size]
    frames: dict[str, list[np.ndarray]]  # by camera
    frame_steps: list[int]  # how many actions had run at each frame
    values: dict[int, float] = field(default_factory=dict)  # the critic's, by step


def read_evaluated(folder: Path, number: int, settings: Overrides, display: Display) -> EpisodeRecord:
    """Replay the episode at this place in an evaluation's records, or else take the frames that were kept of it."""
    results = read_results(folder)
    _check_number(number, len(results["records"]), folder)
    record = results["records"][number]
    suite = next(suite for suite in results["suites"] if suite["suite"] == record["suite"])
    task = next(task for task in results["tasks"] if (task["suite"], task["task"]) == (record["suite"], record["task"]))
    suite_folder = folder / suite["folder"]
    trajectory = _find_trajectory(suite_folder, record)
    _check_steps(trajectory.steps)

    if (suite_folder / FRAMES_FOLDER).is_dir():
        robot = robot_from_json(suite["robot"], RESULTS_FILE)
        frames, frame_steps = _stored_frames(frames_path(suite_folder, trajectory.episode))
        display.say("This episode cannot be replayed, and only one camera was kept. eval.record=true keeps them all.")
    else:
        given = {key: value for key, value in results.get("given", {}).items() if key.startswith("env.")}
        own_results = results | {"suites": [suite], "given": given}  # a replay needs no policy
        keys = trusted_keys(own_results, folder / RESULTS_FILE, override_keys(settings))
        config = load_config(None, settings, command="render", defaults=keys)
        robot, frames = _replay(config, results, record["suite"], trajectory)
        frame_steps = list(range(trajectory.steps + 1))

    outcome = "success" if record["success"] else FAILURE_DESCRIPTIONS.get(record.get("failure"), "failure").lower()
    place = f"{Path(record['suite']).name}, task {record['task']}, start {record['init_state']}, seed {record['seed']}"
    title = f"Episode {number} ({place}): {outcome}"
    actions = trajectory.in_units("robot", robot).actions
    return EpisodeRecord(title, task["instruction"], robot, actions, frames, frame_steps, trajectory.values_by_step)


def read_stored(name: Path, number: int, settings: Overrides) -> EpisodeRecord:
    """Read an episode of a dataset, with all the cameras that it states, or else with `compact.cameras`."""
    config = load_config(None, settings, command="render")
    cameras = config.compact.cameras
    if "cameras" not in config.compact.model_fields_set:
        _, stored = sources.read(
            sources.find_or_download(name), (), config.demos.model_copy(update={"image_keys": None})
        )
        cameras = stored.robot.cameras if stored.robot else cameras
    dataset = Dataset.open(name, cameras, config.demos)
    _check_number(number, len(dataset.episodes), name)
    episode = dataset.episodes[number]
    _check_steps(episode.steps)

    outcome = "success" if episode.success else "failure"
    title = f"Episode {number} of {dataset.path.name}: {outcome if episode.has_outcome else 'no outcome'}"
    frames = {camera: list(images) for camera, images in dataset.frames(episode).items()}
    steps = episode.observed_steps.tolist()
    return EpisodeRecord(title, episode.instruction, dataset.robot, episode.labels, frames, steps)


def _check_number(number: int, count: int, source: Path) -> None:
    if not 0 <= number < count:
        raise UserError(f"{source} has {count} episodes, numbered from 0, so there is no episode {number}.")


def _check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise UserError(f"This episode has {steps:,} steps, and the most that are rendered is {MAX_STEPS:,}.")


def _find_trajectory(folder: Path, record: dict[str, object]) -> Trajectory:
    episode_log = EpisodeLog(folder)
    for episode, trajectory in episode_log.read().items():
        if all(getattr(episode, key) == record[key] for key in ("task", "init_state", "seed", "reset_index")):
            return trajectory
    raise UserError(f"{episode_log.path} lacks this episode. Copy the whole evaluation folder.")


def _stored_frames(path: Path) -> tuple[dict[str, list[np.ndarray]], list[int]]:
    if not path.exists():
        raise UserError(f"This episode cannot be replayed, and its frames were not kept: there is no {path}.")
    frames = list(read_frames(path))
    return {"first camera": [frame.decode() for frame in frames]}, [frame.step for frame in frames]


def _replay(
    config: Config, results: Results, name: str, trajectory: Trajectory
) -> tuple[RobotSpec, dict[str, list[np.ndarray]]]:
    suite = find_suite(config.env.suite, config.env)
    if not suite.capabilities.replay:
        raise UserError(f"{name} cannot replay episodes, and their frames were not kept, as with eval.videos=0.")
    if not is_as_evaluated(suite, results, name):
        raise UserError(f"{suite.name} is not as it was evaluated. Restore its files, or evaluate again.")
    with open_pool(suite, View(suite.robot.cameras, IMAGE_SIZE), PoolSettings(faults=config.faults)) as pool:
        (frames,) = pool.map(partial(replay_cameras, suite, trajectory.episode), [Clip.of(trajectory, suite)])
    return suite.robot, frames
