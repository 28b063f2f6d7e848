"""Statistics of a dataset's states and actions, by which no column is divided by zero or by its rounding errors."""

import numpy as np

from vla_rl.policies.normalizer import MODES, compute_statistics

_RESOLUTION = 1e-6  # relative: values that are closer may differ only by float32's rounding

Statistics = dict[str, list[float]]  # by name, such as `mean`, with a value for each column


def state_statistics(states: np.ndarray) -> Statistics:
    """A constant column is not scaled, so that the network is not swamped when it moves a little on the robot."""
    return _statistics(states, _resolution(states), constant_scale=np.ones(states.shape[1]))


def action_statistics(targets: np.ndarray, actions: np.ndarray) -> Statistics:
    """A constant column gets a tiny scale, so that the robot gets that constant whatever the network predicts.

    `targets` are what the network predicts for the robot's `actions`.
    """
    resolution = _resolution(actions)  # a delta is as coarse as the action that it comes from
    return _statistics(targets, resolution, constant_scale=resolution)


def _resolution(values: np.ndarray) -> np.ndarray:
    return _RESOLUTION * np.abs(values).max(0).clip(min=1)


def _statistics(values: np.ndarray, resolution: np.ndarray, constant_scale: np.ndarray) -> Statistics:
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
