"""Success rates and their uncertainty."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """At 95%."""
    if not episodes:
        return 0.0, 1.0
    z = _Z
    centre = (successes + z * z / 2) / (episodes + z * z)
    half = z * math.sqrt(successes * (episodes - successes) / episodes + z * z / 4) / (episodes + z * z)
    return centre - half if successes else 0.0, centre + half if successes < episodes else 1.0


def summarize(outcomes: Sequence[bool]) -> dict[str, Any]:
    successes, episodes = sum(outcomes), len(outcomes)
    interval = list(wilson_interval(successes, episodes))
    return {
        "successes": successes,
        "episodes": episodes,
        "success_rate": successes / max(1, episodes),
        "interval": interval,
    }


def describe(summary: dict[str, Any]) -> str:
    low, high = summary["interval"]
    count = f"{summary['successes']} of {summary['episodes']}"
    return f"{summary['success_rate']:.1%} ({count}; 95% interval {low:.1%} to {high:.1%})"


def paired(episodes: Sequence[tuple[Hashable, bool, bool]]) -> dict[str, Any]:
    """Each episode is its start and its two outcomes. Episodes that share a start are not independent, so the test and
    the interval count starts. With one episode a start, the test is McNemar's exact one."""
    net: Counter[Hashable] = Counter()
    runs: Counter[Hashable] = Counter()
    for start, first, second in episodes:
        net[start] += second - first
        runs[start] += 1
    count = len(episodes)
    difference = sum(net.values()) / count
    residuals = sum((net[start] - difference * runs[start]) ** 2 for start in runs)
    half = _Z * math.sqrt(residuals * len(runs) / (len(runs) - 1)) / count if len(runs) > 1 else 2.0
    return {
        "episodes": count,
        "successes": [sum(first for _, first, _ in episodes), sum(second for _, _, second in episodes)],
        "gained": sum(second and not first for _, first, second in episodes),
        "lost": sum(first and not second for _, first, second in episodes),
        "difference": difference,
        "interval": [max(-1.0, difference - half), min(1.0, difference + half)],
        "p_value": _sign_flip_test(list(net.values())),
    }


def _sign_flip_test(differences: list[int]) -> float:
    """The chance of a total at least this far from zero, if each difference were as likely to have the other sign."""
    chances = np.ones(1)
    for size in map(abs, filter(None, differences)):
        chances = (np.pad(chances, (2 * size, 0)) + np.pad(chances, (0, 2 * size))) / 2
    totals = np.arange(len(chances)) - len(chances) // 2
    return min(1.0, float(chances[np.abs(totals) >= abs(sum(differences))].sum()))


def describe_change(test: dict[str, Any]) -> str:
    low, high = (100 * bound for bound in test["interval"])
    return f"{100 * test['difference']:+.1f} points (95% interval {low:+.1f} to {high:+.1f}; p = {test['p_value']:.2g})"
