"""Success rates and their uncertainty. Every interval is at 95% confidence."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)  # the half width of a 95% interval, in standard deviations


class PairedOutcome(NamedTuple):
    """Whether the same episode succeeded in each of two evaluations."""

    start: Hashable  # identifies its initial state, which episodes with other seeds may share
    first: bool
    second: bool


def wilson_interval(successes: float, episodes: float) -> tuple[float, float]:
    """Return the Wilson score interval of a success rate."""
    if not episodes:
        return 0.0, 1.0
    z_squared = _Z * _Z
    failures = episodes - successes
    centre = (successes + z_squared / 2) / (episodes + z_squared)
    half_width = _Z * math.sqrt(successes * failures / episodes + z_squared / 4) / (episodes + z_squared)
    low = centre - half_width if successes > 0 else 0.0
    high = centre + half_width if failures > 0 else 1.0
    return low, high


def summarize(outcomes: Sequence[bool], clusters: Sequence[Hashable] | None = None) -> dict[str, Any]:
    """Return the counts, the success rate and its interval, under the keys of `results.json`.

    Outcomes with equal `clusters` were sampled together. The interval takes the worst case, that they always agree.
    """
    episodes = len(outcomes)
    design_effect = sum(size**2 for size in Counter(clusters).values()) / episodes if clusters else 1  # Kish's
    return summarize_counts(sum(outcomes), episodes, design_effect)


def summarize_counts(successes: int, episodes: int, design_effect: float = 1) -> dict[str, Any]:
    return {
        "successes": successes,
        "episodes": episodes,
        "success_rate": successes / max(1, episodes),
        "interval": list(wilson_interval(successes / design_effect, episodes / design_effect)),
    }


def describe(summary: dict[str, Any]) -> str:
    """Put a result of `summarize` into words."""
    if summary["episodes"] == 0:
        return "no success rate (every episode was a fault)"
    low, high = summary["interval"]
    count = f"{summary['successes']} of {summary['episodes']}"
    return f"{summary['success_rate']:.1%} ({count}; 95% interval {low:.1%} to {high:.1%})"


def paired(outcomes: Sequence[PairedOutcome]) -> dict[str, Any]:
    """Return the second success rate minus the first, with its interval and p-value.

    Episodes that share a start are not independent, so the test and the interval count starts. With one episode for
    each start, the test is McNemar's exact test.
    """
    net_gains: Counter[Hashable] = Counter()  # by start
    episode_counts: Counter[Hashable] = Counter()
    for start, first, second in outcomes:
        net_gains[start] += int(second) - int(first)
        episode_counts[start] += 1

    episodes = len(outcomes)
    starts = len(episode_counts)
    difference = sum(net_gains.values()) / episodes
    if starts > 1:
        residuals = [net_gains[start] - difference * count for start, count in episode_counts.items()]
        sum_of_squares = sum(residual**2 for residual in residuals)
        half_width = _Z * math.sqrt(sum_of_squares * starts / (starts - 1)) / episodes
        if math.isclose(sum_of_squares, 0, abs_tol=1e-9):
            _, half_width = wilson_interval(0, starts)  # all starts changed alike, and this share of others may not
    else:
        half_width = 2.0  # one start gives no variance, so the interval covers every possible difference

    first_successes = sum(first for _, first, _ in outcomes)
    second_successes = sum(second for _, _, second in outcomes)
    both_successes = sum(first and second for _, first, second in outcomes)
    return {
        "episodes": episodes,
        "successes": [first_successes, second_successes],
        "gained": second_successes - both_successes,
        "lost": first_successes - both_successes,
        "difference": difference,
        "interval": [max(-1.0, difference - half_width), min(1.0, difference + half_width)],
        "p_value": _sign_flip_test(list(net_gains.values())),
    }


def describe_change(comparison: dict[str, Any]) -> str:
    """Put the result of a paired test into words, in percentage points."""
    points = 100 * comparison["difference"]
    low, high = (100 * bound for bound in comparison["interval"])
    return f"{points:+.1f} points (95% interval {low:+.1f} to {high:+.1f}; p = {comparison['p_value']:.2g})"


def _sign_flip_test(differences: list[int]) -> float:
    """Return the chance of a total at least this far from zero, if each difference were as likely to change sign."""
    probabilities = np.ones(1)  # of each possible total so far, with zero in the middle
    for difference in differences:
        if difference != 0:
            shift = 2 * abs(difference)
            if_added = np.pad(probabilities, (shift, 0))
            if_subtracted = np.pad(probabilities, (0, shift))
            probabilities = (if_added + if_subtracted) / 2

    totals = np.arange(len(probabilities)) - len(probabilities) // 2
    is_as_extreme = np.abs(totals) >= abs(sum(differences))
    return min(1.0, float(probabilities[is_as_extreme].sum()))
