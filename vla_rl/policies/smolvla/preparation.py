"""Writing what a SmolVLA needs before it can imitate a new dataset, in LeRobot's layout."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vla_rl.model_files.shards import open_shards
from vla_rl.model_files.weights import Weights
from vla_rl.policies.dataset_statistics import action_statistics, state_statistics
from vla_rl.policies.family import Prepared, TrainingData
from vla_rl.policies.flow import check_action_width
from vla_rl.policies.lerobot.writer import NewRobot, write_lerobot_files
from vla_rl.policies.smolvla.from_vlm import NewSmolVla
from vla_rl.policies.smolvla.loading import open_checkpoint
from vla_rl.policies.smolvla.options import SmolVlaOptions
from vla_rl.policies.smolvla.policy import FRAME_SIZE, check_state_width
from vla_rl.policies.source import Source


def prepare(source: Source, options: SmolVlaOptions, out: Path, data: TrainingData) -> Prepared:
    _describe_robot(source, options.cameras, out, data)
    return Prepared({"stats_key": None, "cameras": options.cameras})


def prepare_from_vlm(source: Source, options: SmolVlaOptions, out: Path, data: TrainingData) -> Prepared:
    new = NewSmolVla(source, options)
    new.write(out)
    _describe_robot(replace(source, folder=out, weights=Weights(open_shards(out))), new.view.cameras, out, data)
    vlm_files = tuple(path.name for path in source.folder.iterdir())
    return Prepared({"family": options.family_name, "cameras": new.view.cameras}, dropped_files=vlm_files)


def _describe_robot(source: Source, cameras: tuple[str, ...] | None, out: Path, data: TrainingData) -> None:
    config, checkpoint = open_checkpoint(source)
    check_action_width(data.robot.action_size, config.max_action_dim)
    check_state_width(data.robot.state_size, config)
    states = np.concatenate(data.states, dtype=np.float64)
    actions = np.concatenate(data.actions, dtype=np.float64)
    frame_size = min(FRAME_SIZE, config.image_size)
    robot = NewRobot(data.robot, cameras, frame_size, state_statistics(states), action_statistics(actions, actions))
    write_lerobot_files(source, checkpoint, out, robot)
