"""The files that an OpenVLA checkpoint needs before it can imitate a new dataset, or become OFT."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vla_rl.files import write_json
from vla_rl.policies.normalizer import compute_statistics
from vla_rl.policies.openvla.network import L1Head, Projector
from vla_rl.policies.openvla.options import OpenVlaOptions
from vla_rl.policies.source import Source


def missing_parts(source: Source, options: OpenVlaOptions) -> tuple[str, ...]:
    """Those that `policy.head=l1` asks for."""
    if options.head != "l1" or any(name.startswith("action_head.") for name in source.weights.specs):
        return ()
    has_state = any(name.startswith("proprio_projector.") for name in source.weights.specs)
    return ("action_head",) if has_state else ("action_head", "proprio_projector")


def prepare(
    source: Source, options: OpenVlaOptions, out: Path, states: list[np.ndarray], actions: list[np.ndarray]
) -> str | None:
    """Write them into `out`, from each episode's states and actions. Returns the key of the statistics."""
    state, action = np.concatenate(states), np.concatenate(actions)
    action = np.hstack([action[:, :-1], (1 - action[:, -1:]) / 2])  # its gripper is 1 when open, and is not scaled
    scaled = {"action": compute_statistics(action) | {"mask": [True] * (action.shape[1] - 1) + [False]}}
    key = options.stats_key or source.suite
    counts = {"num_transitions": len(action), "num_trajectories": len(actions)}
    write_json(out / "dataset_statistics.json", {str(key): scaled | {"proprio": compute_statistics(state)} | counts})
    (width,) = source.weights.specs["language_model.model.norm.weight"].shape
    new: dict[str, Callable[[], nn.Module]] = {
        "action_head": lambda: nn.ModuleDict({"model": L1Head(width, action.shape[1])}),
        "proprio_projector": lambda: Projector(state.shape[1], width, width),
    }
    for part in missing_parts(source, options):
        torch.save(new[part]().state_dict(), out / f"{part}--0_checkpoint.pt")
    return key
