"""Computing the statistics of a dataset's states and actions, as they are after a checkpoint's transforms."""

import numpy as np
import torch

from vla_rl.policies.family import TrainingData
from vla_rl.policies.normalizer import MODES, compute_statistics
from vla_rl.policies.openpi.transforms import Transforms

_MAX_CHUNKS = 20_000  # the statistics of delta actions are taken over about this many chunks at most
_RESOLUTION = 1e-6  # relative: values that are closer may differ only by float32's rounding

Statistics = dict[str, list[float]]  # by name, such as `mean`, with a value for each column


def state_statistics(data: TrainingData, transforms: Transforms) -> Statistics:
    """A constant column is not scaled, so that the network is not swamped when it moves a little on the robot."""
    raw_states = np.concatenate(data.states, dtype=np.float64)
    states = transforms.state_to_model(torch.from_numpy(raw_states)).numpy()
    return _statistics(states, _resolution(states), constant_scale=np.ones(states.shape[1]))


def action_statistics(data: TrainingData, transforms: Transforms, horizon: int) -> Statistics:
    """A constant column gets a tiny scale, so that the robot gets that constant whatever the network predicts."""
    chunk_length = horizon if transforms.delta_columns else 1
    stride = 1 + sum(map(len, data.actions)) // _MAX_CHUNKS if transforms.delta_columns else 1
    targets = []
    for states, actions in zip(data.states, data.actions, strict=True):
        starts = np.arange(0, len(actions), stride)
        chunk_steps = starts[:, None] + np.arange(chunk_length)
        chunks = actions.take(chunk_steps, axis=0, mode="clip")  # the last action repeats past the end
        targets.append(transforms.actions_to_model(chunks, states[starts]).reshape(-1, actions.shape[1]))

    resolution = _resolution(np.concatenate(data.actions))  # a delta is as coarse as the action that it comes from
    return _statistics(np.concatenate(targets), resolution, constant_scale=resolution)


def _resolution(values: np.ndarray) -> np.ndarray:
    return _RESOLUTION * np.abs(values).max(0).clip(min=1)


def _statistics(values: np.ndarray, resolution: np.ndarray, constant_scale: np.ndarray) -> Statistics:
    """Return statistics by which no column is divided by zero, or by its rounding errors."""
    statistics = compute_statistics(values)
    for column in range(values.shape[1]):
        lowest = statistics["min"][column]
        highest = statistics["max"][column]
        if highest - lowest <= resolution[column]:
            scale = float(constant_scale[column])
            statistics["std"][column] = scale
            lowest -= scale
            highest += scale
        for low, high in (MODES["quantile"], MODES["decile"], MODES["bounds"]):
            if statistics[high][column] - statistics[low][column] <= resolution[column]:
                statistics[low][column] = lowest
                statistics[high][column] = highest
    return statistics
