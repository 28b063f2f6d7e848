"""Which rank runs which rows of a minibatch, and in which pass.

Rows are stored on the rank that collected them. Episodes differ in length and whole groups are left out, so some ranks
hold several times as many as others, and every rank would wait for the busiest.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_MAX_PADDING = 0.08  # the share of extra rows that passes of the full size may cost


class Pass(NamedTuple):
    """One forward pass of every rank. Its arrays hold positions among the minibatch's rows."""

    positions: list[np.ndarray]  # by rank, in the order of the ranks that hold them; none is empty
    counts: list[int]  # by rank: how many it trains on. A rank with 0 runs one row, for its collectives alone.
    size: int  # the most rows of a rank


def plan_minibatch(rows: np.ndarray, world_size: int, sizes: Mapping[bool, int]) -> list[Pass]:
    """Plan passes over all ranks' `rows`, which are entries of the buffer's index. `sizes` goes by `has_prefix`.

    Rows whose frozen prefix is stored get passes of their own, since all ranks must run the same blocks.
    """
    passes = []
    for has_prefix in (True, False):
        positions = np.flatnonzero(rows["has_prefix"] == has_prefix)
        if len(positions):
            passes += _plan_passes(positions, rows["rank"], world_size, sizes[has_prefix])
    return passes


def _plan_passes(positions: np.ndarray, holders: np.ndarray, world_size: int, size: int) -> list[Pass]:
    """Share the rows at `positions` evenly. `holders` has the rank that holds each row of the minibatch."""
    shares = _share_rows(positions, holders, world_size)
    pass_count = math.ceil(max(map(len, shares)) / size)
    parts_by_rank = [np.array_split(share, pass_count) for share in shares]

    passes = []
    for parts in zip(*parts_by_rank, strict=True):
        filled = [part if len(part) else positions[:1] for part in parts]
        in_arrival_order = [part[np.argsort(holders[part], kind="stable")] for part in filled]
        passes.append(Pass(in_arrival_order, counts=[len(part) for part in parts], size=size))
    return passes


def _share_rows(positions: np.ndarray, holders: np.ndarray, world_size: int) -> list[np.ndarray]:
    """Give the ranks equally many rows, to within one, and move as few as possible."""
    held = [positions[holders[positions] == rank] for rank in range(world_size)]
    quotas = np.full(world_size, len(positions) // world_size)
    busiest_first = np.argsort([-len(rows) for rows in held], kind="stable")
    quotas[busiest_first[: len(positions) % world_size]] += 1

    surplus = np.sort(np.concatenate([rows[quota:] for rows, quota in zip(held, quotas, strict=True)]))
    shares = []
    for rows, quota in zip(held, quotas, strict=True):
        missing = max(0, quota - len(rows))
        shares.append(np.concatenate([rows[:quota], surplus[:missing]]))
        surplus = surplus[missing:]
    return shares


def fixed_pass_sizes(
    has_prefix: np.ndarray, minibatches: int, world_size: int, limit: int, chunk_share: float = 1.0
) -> dict[bool, int]:
    """Return the size that an update pads each kind of pass to. `has_prefix` flags all the rows of an epoch."""
    sizes = {}
    for kind in np.unique(has_prefix).tolist():
        share = np.mean(has_prefix == kind)
        mean_rows = chunk_share * np.count_nonzero(has_prefix == kind) / minibatches
        # A minibatch's share varies by chance, and one row too many would cost a further pass.
        deviation = math.sqrt(mean_rows * (1 - share) * (1 - chunk_share / minibatches))
        sizes[kind] = _fixed_pass_size(math.ceil(mean_rows + 2 * deviation), world_size, limit)
    return sizes


def _fixed_pass_size(step_rows: int, world_size: int, limit: int) -> int:
    """Choose for optimizer steps of up to `step_rows` rows.

    The full size is preferred, since it may be acting's too, and then nothing needs scoring again. Over many ranks it
    can double the work, as when 17 rows a rank become two passes of 16.
    """
    rows_per_rank = math.ceil(step_rows / world_size)
    pass_count = math.ceil(rows_per_rank / limit)
    if world_size == 1 or pass_count * limit * world_size <= (1 + _MAX_PADDING) * step_rows:
        return limit
    return math.ceil(rows_per_rank / pass_count)
