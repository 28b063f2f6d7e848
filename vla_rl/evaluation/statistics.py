"""Success rates and their uncertainty."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """At 95%."""
    z = NormalDist().inv_cdf(0.975)
    centre = (successes + z * z / 2) / (episodes + z * z)
    half = z * math.sqrt(successes * (episodes - successes) / episodes + z * z / 4) / (episodes + z * z)
    return centre - half if successes else 0.0, centre + half if successes < episodes else 1.0


def summarise(outcomes: Sequence[bool]) -> dict[str, Any]:
    successes, episodes = sum(outcomes), len(outcomes)
    interval = list(wilson_interval(successes, episodes))
    return {"successes": successes, "episodes": episodes, "success_rate": successes / episodes, "interval": interval}


def describe(summary: dict[str, Any]) -> str:
    low, high = summary["interval"]
    count = f"{summary['successes']} of {summary['episodes']}"
    return f"{summary['success_rate']:.1%} ({count}; 95% interval {low:.1%} to {high:.1%})"
