"""A run, put into words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vla_rl.evaluation.statistics import describe
from vla_rl.sim.protocol import Suite


def describe_run(algorithm: str, suite: Suite, tasks: list[int], run: Path) -> str:
    method = algorithm if ":" in algorithm else algorithm.upper()
    return f"Training on {len(tasks)} of {suite.name}'s tasks by {method}, in {run}"


def describe_outcome(before: dict[str, Any], after: dict[str, Any], run: Path) -> str:
    return (
        f"\nBefore RL: {describe(before)}\nAfter RL:  {describe(after)}\n"
        f"Videos:    {run / 'eval/before/videos'} and {run / 'eval/after/videos'}\n"
        f"Report:    {run / 'report.html'}\nModel:     {run / 'latest/merged'}"
    )


def describe_iteration(line: Mapping[str, float], iterations: int) -> str:
    text = f"Iteration {line['iteration']}/{iterations}: success {line['success_rate']:.0%}"
    text += f", reward {line['reward']:.3g}" if "reward/success" in line else ""
    if not line["optimizer_steps"]:
        return f"{text}, no update ({_why_no_update(line)})"
    text += f", entropy {line['entropy']:.2f}" if "entropy" in line else ""
    text += f", {line['collect_seconds'] + line['update_seconds']:.1f} s"
    return f"{text} (critic warmup)" if line.get("critic_warmup") else text


def _why_no_update(line: Mapping[str, float]) -> str:
    if line["faults"] == line["episodes"]:
        return "the simulator broke down in every episode"
    return "no group had mixed outcomes" if line.get("groups_kept") == 0 else "no gradient was finite"


def explain_stall(line: Mapping[str, float], iterations: int, run: Path) -> str:
    if line["faults"] > line["episodes"] / 2:
        advice = "The simulator broke down in most episodes. Check the scene."
    elif not line["optimizer_steps"] and line.get("groups_kept") != 0:
        advice = "No gradient was finite. Check algo.loss, and lower learner.lr."
    elif "reward/success" in line:
        advice = f"The rewards do not tell attempts apart. Check the reward/ keys in {run / 'metrics.jsonl'}."
    elif line["success_rate"] > 0.5:
        advice = f"The policy nearly always succeeds. To finish here, set run.iterations={line['iteration']}."
    else:
        advice = (
            f"The policy hardly ever succeeds. Watch the videos and model_view.png in {run / 'eval/before'}. Check "
            "policy.stats_key, the cameras and the step limit; or start from more imitation, or add a reward.function."
        )
    return f"There was nothing to learn from for {iterations} iterations. {advice} To go on, set run.patience=null."
