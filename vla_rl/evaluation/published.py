"""The success rates that their authors report for checkpoints on the hub. A result far below one is suspect."""

import warnings
from typing import NamedTuple

from vla_rl.display import Display
from vla_rl.evaluation.results import Results
from vla_rl.sim.protocol import Suite

_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
_MARGIN = 0.05  # the authors' own seeds and hardware move a rate by a few points


class _Series(NamedTuple):
    """Four checkpoints, each tuned on one of `_SUITES`."""

    prefix: str
    endings: tuple[str, ...]
    percentages: tuple[float, ...]
    protocol: str


# From the READMEs of OpenVLA and SimpleVLA-RL, and the paper of OpenVLA-OFT.
_PUBLISHED = (
    _Series(
        "openvla/openvla-7b-finetuned-libero-", ("spatial", "object", "goal", "10"), (84.7, 88.4, 79.2, 53.7), "openvla"
    ),
    _Series(
        "moojink/openvla-7b-oft-finetuned-libero-",
        ("spatial", "object", "goal", "10"),
        (97.6, 98.4, 97.9, 94.5),
        "openvla",
    ),
    _Series(
        "Haozhan72/Openvla-oft-SFT-libero",
        ("-spatial-traj1", "-object-traj1", "-goal-traj1", "10-traj1"),
        (63.6, 54.9, 59.6, 17.3),
        "simplevla",
    ),
)


def mention_published_score(hub_name: str, suite: Suite, results: Results, display: Display) -> None:
    """Show the published rate of a checkpoint that has one, and warn if the result is clearly below it."""
    published = _find(hub_name, suite.name)
    if published is None or not results["episodes"]:
        return
    rate, protocol = published
    text = f"The authors of {hub_name} report {rate:.1%} on all of {suite.name}, under eval.protocol={protocol}."
    _, upper_bound = results["interval"]
    if upper_bound >= rate - _MARGIN:
        display.say(text)
        return
    advice = "Look at model_view.png, and check the protocol and the policy.* keys."
    if len(results["tasks"]) < len(suite.tasks):
        advice += " Single tasks can also be much harder than the mean."
    warnings.warn(f"{text} This result's interval ends far below that, at {upper_bound:.1%}. {advice}", stacklevel=1)


def _find(hub_name: str, suite: str) -> tuple[float, str] | None:
    name, _, _revision = hub_name.partition("@")
    for series in _PUBLISHED:
        for tuned_on, ending, percentage in zip(_SUITES, series.endings, series.percentages, strict=True):
            if tuned_on == suite and name.lower() == (series.prefix + ending).lower():
                return percentage / 100, series.protocol
    return None
