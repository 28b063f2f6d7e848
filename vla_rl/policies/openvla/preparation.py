"""Writing the files that an OpenVLA checkpoint needs before it can imitate a new dataset, or become OFT."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.files import write_json
from vla_rl.model_files.weights import EXPLORATION_FILE
from vla_rl.policies.family import Prepared, TrainingData
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.policies.openvla.base import LIBERO_CHUNK
from vla_rl.policies.openvla.component_files import has_module
from vla_rl.policies.openvla.gripper import gripper_from_simulator, is_gripper_command
from vla_rl.policies.openvla.network import build_action_head, build_proprio_projector
from vla_rl.policies.openvla.options import OftOptions, OpenVlaOptions
from vla_rl.policies.source import Source
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec


def missing_parts(source: Source, options: OpenVlaOptions, robot: RobotSpec) -> tuple[str, ...]:
    """Return the components that `policy.head=l1` asks for and the checkpoint lacks, or that have other sizes."""
    specs = source.weights.specs
    becomes_l1 = options.head == "l1" and not has_module(source, "action_head")
    missing = []

    head_output = specs.get("action_head.model.fc2.weight")
    if becomes_l1 or (head_output and head_output.shape[0] != robot.action_size):
        missing.append("action_head")

    projector_input = specs.get("proprio_projector.fc1.weight")
    needs_projector = projector_input.shape[1] != robot.state_size if projector_input else becomes_l1
    if needs_projector and robot.state_size:
        missing.append("proprio_projector")
    return tuple(missing)


def prepare(source: Source, options: OftOptions, oft: bool, out: Path, data: TrainingData) -> Prepared:
    """Write the dataset's statistics and the missing components into `out`."""
    robot = data.robot
    actions = np.concatenate(data.actions)
    converts_gripper = _converts_gripper(options, robot, actions)
    key = options.stats_key or source.suite
    write_json(out / "dataset_statistics.json", {str(key): _compute_dataset_statistics(data, converts_gripper)})

    (width,) = source.weights.specs["language_model.model.norm.weight"].shape
    missing = missing_parts(source, options, robot)
    if "action_head" in missing:
        action_head = build_action_head(width, robot.action_size)
        torch.save(action_head.state_dict(), out / "action_head--0_checkpoint.pt")
    if "proprio_projector" in missing:
        proprio_projector = build_proprio_projector(robot.state_size, width)
        torch.save(proprio_projector.state_dict(), out / "proprio_projector--0_checkpoint.pt")
    dropped = missing if robot.state_size else (*missing, "proprio_projector")
    dropped_files = [path.name for name in dropped for path in source.folder.glob(f"{name}--*_checkpoint.pt")]
    if "action_head" in missing:
        dropped_files.append(EXPLORATION_FILE)  # the noise around another head's actions

    keys: dict[str, Any] = {"stats_key": key, "gripper": "openvla" if converts_gripper else "none"}
    if not converts_gripper or robot.action_size != LIBERO_ROBOT.action_size:
        # Targets are clipped to the statistics. Quantiles would put a joint's outermost poses out of reach.
        keys["normalization"] = options.normalization or "bounds"
        if oft:
            keys["chunk"] = options.chunk or LIBERO_CHUNK
    return Prepared(keys, tuple(dropped_files))


def _converts_gripper(options: OftOptions, robot: RobotSpec, actions: np.ndarray) -> bool:
    """Keep OpenVLA's convention for an arm like those that it was trained on, so that its own clients still work."""
    has_one_gripper_last = robot.gripper_columns == (robot.action_size - 1,)
    return options.gripper != "none" and has_one_gripper_last and is_gripper_command(actions[:, -1])


def _compute_dataset_statistics(data: TrainingData, converts_gripper: bool) -> dict[str, Any]:
    """Return one entry of upstream's dataset_statistics.json."""
    actions = np.concatenate(data.actions)
    mask = [True] * data.robot.action_size
    if converts_gripper:
        actions = gripper_from_simulator(actions)
        mask[-1] = False  # the gripper is not normalised
    return {
        "action": compute_statistics(actions) | {"mask": mask},
        "proprio": compute_statistics(np.concatenate(data.states)),
        "num_transitions": len(actions),
        "num_trajectories": len(data.actions),
    }
