"""Means over seeds, with their 95% intervals. A run is one sample, however many episodes it was evaluated on."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy import stats

from vla_rl.evaluation.statistics import wilson_interval
from vla_rl.study.grouping import Group

_MAX_POINTS = 400  # of a curve
UNBOUNDED = (-math.inf, math.inf)
RATE_BOUNDS = (0.0, 1.0)


class Band(NamedTuple):
    """A mean and the ends of its interval. With one seed there is no interval, and the ends are NaN."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_over_seeds(values: Sequence[float] | np.ndarray, bounds: tuple[float, float]) -> Band:
    """Take Student's t interval of values [seeds, ...], cut to the bounds that they cannot leave."""
    samples = np.asarray(values, float)
    seeds = len(samples)
    mean = samples.mean(axis=0)
    half_width = np.full_like(mean, np.nan)
    if seeds > 1:
        half_width = stats.t.ppf(0.975, seeds - 1) * samples.std(axis=0, ddof=1) / math.sqrt(seeds)
    return Band(mean, np.clip(mean - half_width, *bounds), np.clip(mean + half_width, *bounds))


def mean_curve(group: Group, key: str, axis: str, bounds: tuple[float, float]) -> tuple[np.ndarray, Band] | None:
    """Interpolate the seeds' curves to common x values, as far as all of them reach. Return those values and the band.

    Unfinished runs count only in a group that has no others, since one would cut every curve short.
    """
    curves = [curve for run in group.finished or group.runs if len(curve := run.curve(key, axis))]
    if not curves:
        return None
    start = max(curve[0, 0] for curve in curves)
    end = max(start, min(curve[-1, 0] for curve in curves))
    xs = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    xs = xs[(xs >= start) & (xs <= end)]
    if len(xs) > _MAX_POINTS:
        xs = np.linspace(start, end, _MAX_POINTS)
    values = np.array([np.interp(xs, curve[:, 0], curve[:, 1]) for curve in curves])
    return xs, mean_over_seeds(values, bounds)


class Summary(NamedTuple):
    """A group's finished runs. The fields are columns of `summary.csv`, and are None where there is no figure."""

    seeds: int
    success_rate: float | None = None
    success_low: float | None = None
    success_high: float | None = None
    interval_over: str | None = None  # `seeds`, or `episodes` for a single seed
    success_std: float | None = None
    success_before: float | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    env_steps: int | None = None
    hours: float | None = None
    unfinished: int = 0


def summarize_group(group: Group) -> Summary:
    runs = group.finished
    summary = Summary(seeds=len(runs), unfinished=len(group.runs) - len(runs))
    evaluations = [run.after for run in runs if run.after]
    if not evaluations:
        return summary

    rates = [results["success_rate"] for results in evaluations]
    summary = summary._replace(
        success_rate=fmean(rates),
        env_steps=round(fmean(max(run.totals("steps").values()) for run in runs)),
        hours=fmean(max(run.totals("hours").values()) for run in runs),
    )
    # Seeds that happen to agree would give an interval of no width. It is never narrower than their episodes'.
    episodes = sum(results["episodes"] for results in evaluations)
    pooled_low, pooled_high = wilson_interval(fmean(rates) * episodes, episodes)
    if len(runs) == 1:
        low, high = evaluations[0]["interval"]
        summary = summary._replace(success_low=low, success_high=high, interval_over="episodes")
    else:
        _, low, high = map(float, mean_over_seeds(rates, RATE_BOUNDS))
        low, high = min(low, pooled_low), max(high, pooled_high)
        summary = summary._replace(success_low=low, success_high=high, interval_over="seeds", success_std=stdev(rates))

    rates_before = [run.before["success_rate"] for run in runs if run.before]
    if len(rates_before) < len(runs):
        return summary
    gain, low, high = map(float, mean_over_seeds(np.subtract(rates, rates_before), (-1, 1)))
    rate_before = fmean(rates_before)
    summary = summary._replace(success_before=rate_before, gain=gain)
    if len(runs) == 1:
        return summary
    return summary._replace(gain_low=min(low, pooled_low - rate_before), gain_high=max(high, pooled_high - rate_before))
