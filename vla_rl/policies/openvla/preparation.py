"""Writing the files that an OpenVLA checkpoint needs before it can imitate a new dataset, or become OFT."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.files import write_json
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.policies.openvla.component_files import has_module
from vla_rl.policies.openvla.gripper import gripper_from_simulator
from vla_rl.policies.openvla.network import build_action_head, build_proprio_projector
from vla_rl.policies.openvla.options import OpenVlaOptions
from vla_rl.policies.source import Source


def missing_parts(source: Source, options: OpenVlaOptions) -> tuple[str, ...]:
    """Return the components that `policy.head=l1` asks for and the checkpoint lacks."""
    if options.head != "l1" or has_module(source, "action_head"):
        return ()
    if has_module(source, "proprio_projector"):
        return ("action_head",)
    return ("action_head", "proprio_projector")


def prepare(
    source: Source, options: OpenVlaOptions, out: Path, states: list[np.ndarray], actions: list[np.ndarray]
) -> str | None:
    """Write the dataset's statistics and the missing components into `out`. Return the key of the statistics.

    `states` and `actions` hold one array [steps, size] for each episode.
    """
    key = options.stats_key or source.suite
    write_json(out / "dataset_statistics.json", {str(key): _compute_dataset_statistics(states, actions)})

    (width,) = source.weights.specs["language_model.model.norm.weight"].shape
    missing = missing_parts(source, options)
    if "action_head" in missing:
        action_head = build_action_head(width, action_size=actions[0].shape[1])
        torch.save(action_head.state_dict(), out / "action_head--0_checkpoint.pt")
    if "proprio_projector" in missing:
        proprio_projector = build_proprio_projector(state_size=states[0].shape[1], width=width)
        torch.save(proprio_projector.state_dict(), out / "proprio_projector--0_checkpoint.pt")
    return key


def _compute_dataset_statistics(states: list[np.ndarray], actions: list[np.ndarray]) -> dict[str, Any]:
    """Return one entry of upstream's dataset_statistics.json."""
    all_actions = gripper_from_simulator(np.concatenate(actions))
    num_transitions, action_size = all_actions.shape
    mask = [True] * (action_size - 1) + [False]  # the gripper is not normalised
    return {
        "action": compute_statistics(all_actions) | {"mask": mask},
        "proprio": compute_statistics(np.concatenate(states)),
        "num_transitions": num_transitions,
        "num_trajectories": len(actions),
    }
