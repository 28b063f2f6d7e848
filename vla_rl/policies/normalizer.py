"""Normalising states and actions by a dataset's statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.errors import UserError

# The two statistics that each mode reads. All modes but `zscore` map them to -1 and 1.
MODES = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "decile": ("q10", "q90"), "bounds": ("min", "max")}
PADDED_SIZE = 32  # statistics may be padded with zeros to the width of a flow policy's network
_RANGE_MARGIN = 0.1  # of a range's width: a value within this of its ends loses little by being clipped
_MOST_OUT_OF_RANGE = 0.1  # the share of a column's values that may lie further out
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ROUNDING = 1e-6  # relative: the estimated quantiles of a constant column may cross by this much


@dataclass(frozen=True)
class Normalizer:
    """An affine map for each dimension: raw = normalized * scale + centre."""

    centre: np.ndarray  # [size]
    scale: np.ndarray  # [size]

    @classmethod
    def of(
        cls, statistics: Mapping[str, Any], mode: str, epsilon: float, where: str, size: int | None = None
    ) -> "Normalizer":
        """Build a normalizer from stored statistics. `where` names their file in error messages.

        Dimensions whose `mask` entry is false are left as they are. Entries beyond `size` are padding, and are dropped.
        """
        if not isinstance(statistics, Mapping):
            raise UserError(f"The statistics of {where} should map names such as `mean` to lists of numbers.")
        keys = MODES[mode]
        missing = [key for key in keys if statistics.get(key) is None]
        if missing:
            raise UserError(
                f"{where} lacks {' and '.join(missing)}, which {mode} needs. Restore the file, or set "
                "policy.normalization or, in LeRobot's layout, its processor's norm_map."
            )

        values = read_columns(statistics, keys, where)
        mask = _read_mask(statistics, values.shape[1], where)[:size]
        values = values[:, :size]
        if not (np.abs(values) <= _FLOAT32_MAX).all():
            raise UserError(f"The statistics of {where} are not finite in float32.")

        if mode == "zscore":
            centre, std = values
            _refuse_columns(mask & (std < 0), "a negative std", where)
            scale = std + epsilon
        else:
            low, high = values
            rounding = _ROUNDING * np.abs(low).clip(min=1)
            _refuse_columns(mask & (low > high + rounding), f"{keys[0]} above {keys[1]}", where)
            scale = ((high - low).clip(min=0) + epsilon) / 2
            centre = low + scale
        return cls(centre=np.where(mask, centre, 0.0), scale=np.where(mask, scale, 1.0))

    def __len__(self) -> int:
        return len(self.centre)

    def first(self, size: int, where: str) -> "Normalizer":
        """Return the normalizer of the first `size` dimensions. `where` names the statistics in the error message."""
        if size > len(self):
            raise UserError(f"The statistics of {where} have {len(self)} values, where {size} are needed.")
        return Normalizer(self.centre[:size], self.scale[:size])

    def normalize(self, raw: Tensor) -> Tensor:
        """Normalise values [..., size], and return them in float32."""
        if raw.shape[-1] != len(self):  # it could be broadcast
            raise UserError(f"This policy's statistics are for {len(self)} values, and it was given {raw.shape[-1]}.")
        centre = torch.from_numpy(self.centre).to(raw.device)
        scale = torch.from_numpy(self.scale).to(raw.device)
        return ((raw - centre) / scale).float()

    def unnormalize(self, normalized: np.ndarray) -> np.ndarray:
        return normalized * self.scale + self.centre


def read_columns(statistics: Mapping[str, Any], keys: Sequence[str], where: str) -> np.ndarray:
    """Return the lists that `keys` name as an array [keys, size]."""
    problem = f"The statistics {' and '.join(keys)} of {where} should be lists of numbers, all of one length."
    try:
        values = np.array([statistics.get(key) for key in keys], np.float64)
    except (ValueError, TypeError, OverflowError):
        raise UserError(problem) from None
    if values.ndim != 2:
        raise UserError(problem)
    return values


def _read_mask(statistics: Mapping[str, Any], size: int, where: str) -> np.ndarray:
    mask = statistics.get("mask") or [True] * size
    if not isinstance(mask, Sequence) or len(mask) != size or any(flag not in (True, False) for flag in mask):
        raise UserError(f"The mask in the statistics of {where} should be a list of {size} times true or false.")
    return np.array(mask, bool)


def _refuse_columns(is_wrong: np.ndarray, problem: str, where: str) -> None:
    if is_wrong.any():
        raise UserError(
            f"The statistics of {where} have {problem} in column {is_wrong.argmax()}. Restore or recompute them."
        )


def compute_statistics(values: np.ndarray) -> dict[str, list[float]]:
    """Return the statistics that all the modes need, for each column of `values` [rows, size]."""
    if values.shape[1] == 0:  # the state of a robot that has none
        return {name: [] for names in MODES.values() for name in names}
    statistics = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0), "max": values.max(0)}
    for percent in (1, 10, 90, 99):
        statistics[f"q{percent:02d}"] = np.percentile(values, percent, axis=0)

    # A column that hardly ever moves has equal quantiles, and its rare moves would be scaled up without bound. Its
    # minimum and maximum stand in for them.
    for low, high in (MODES["quantile"], MODES["decile"]):
        has_no_spread = statistics[low] == statistics[high]
        statistics[low] = np.where(has_no_spread, statistics["min"], statistics[low])
        statistics[high] = np.where(has_no_spread, statistics["max"], statistics[high])
    return {name: statistic.tolist() for name, statistic in statistics.items()}


def describe_out_of_range(name: str, actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> str | None:
    """Say where a policy that clips its targets to a range would lose much of the actions of the dataset `name`."""
    margin = _RANGE_MARGIN * (high - low) + 1e-5  # a constant column may have gone through float32
    shares = ((actions < low - margin) | (actions > high + margin)).mean(0)
    column = int(shares.argmax())
    if shares[column] <= _MOST_OUT_OF_RANGE:
        return None
    return (
        f"In column {column}, this policy's action_range is {low[column]:.4g} to {high[column]:.4g}, and the actions "
        f"of {name} run from {actions[:, column].min():.4g} to {actions[:, column].max():.4g}."
    )
