"""Normalising states and actions by a dataset's statistics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.errors import UserError

# The two statistics that each mode reads. All but `zscore` map them to -1 and 1.
MODES = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "decile": ("q10", "q90"), "bounds": ("min", "max")}


@dataclass(frozen=True)
class Normalizer:
    """raw = normalised * scale + centre."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(
        cls, statistics: Mapping[str, Any], mode: str, epsilon: float, where: str, size: int | None = None
    ) -> "Normalizer":
        """Values whose `mask` entry is false are left as they are. Lists longer than `size` are padded, and are cut."""
        if missing := [key for key in MODES[mode] if statistics.get(key) is None]:
            raise UserError(f"{where} lacks {' and '.join(missing)}, which {mode} needs. Set policy.normalization.")
        try:
            first, second = np.array([statistics[key] for key in MODES[mode]], np.float64)[:, :size]
            mask = np.broadcast_to(np.array(statistics.get("mask") or [True], bool)[:size], first.shape)
        except (ValueError, TypeError, IndexError):
            raise UserError(f"The statistics of {where} should be lists of numbers, all of one length.") from None
        if not np.isfinite([first, second]).all():
            raise UserError(f"The statistics of {where} are not finite.")
        scale = second + epsilon if mode == "zscore" else (second - first + epsilon) / 2
        centre = first if mode == "zscore" else first + scale
        return cls(np.where(mask, centre, 0.0), np.where(mask, scale, 1.0))

    def __len__(self) -> int:
        return len(self.centre)

    def normalize(self, raw: Tensor) -> Tensor:
        centre, scale = (torch.from_numpy(part).to(raw.device) for part in (self.centre, self.scale))
        return ((raw - centre) / scale).float()

    def unnormalize(self, normalised: np.ndarray) -> np.ndarray:
        return normalised * self.scale + self.centre


def compute_statistics(values: np.ndarray) -> dict[str, list[float]]:
    """Of rows [n, size], for every mode."""
    found = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0), "max": values.max(0)}
    found |= {f"q{percent:02d}": np.percentile(values, percent, axis=0) for percent in (1, 10, 90, 99)}
    # A value that hardly ever moves has equal quantiles, and its rare moves would be scaled up without bound.
    for low, high in (("q01", "q99"), ("q10", "q90")):
        flat = found[low] == found[high]
        found[low], found[high] = np.where(flat, found["min"], found[low]), np.where(flat, found["max"], found[high])
    return {name: one.tolist() for name, one in found.items()}
