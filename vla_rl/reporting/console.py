"""What a run and an evaluation print on the console."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vla_rl.checkpoint.saves import kept_saves
from vla_rl.evaluation.failures import sort_failures
from vla_rl.evaluation.statistics import describe, summarize_counts
from vla_rl.evaluation.variants import describe_coverage, describe_perturbations
from vla_rl.model_files.save_info import best_save, read_save_info
from vla_rl.sim.protocol import Suite


def describe_run(algorithm: str, suite: Suite, tasks: list[int], run: Path) -> str:
    is_user_code = ":" in algorithm  # as in file.py:name, whose case matters
    method = algorithm if is_user_code else algorithm.upper()
    return f"Training on {len(tasks)} of {suite.name}'s tasks by {method}, in {run}"


def describe_outcome(before: dict[str, Any], after: dict[str, Any], run: Path) -> str:
    """Summarise a finished run. `before` and `after` are the results of its two evaluations."""
    lines = ["", f"Before RL: {describe(before)}", f"After RL:  {describe(after)}"]
    has_several_suites = len(after["suites"]) > 1
    if has_several_suites:
        for suite_before, suite in zip(before["suites"], after["suites"], strict=True):
            lines.append(f"  {suite['suite']}: from {suite_before['success_rate']:.1%} to {describe(suite)}")
    if after["videos"]:
        videos = "*/videos" if has_several_suites else "videos"
        lines.append(f"Videos:    {run / 'eval/before' / videos} and {run / 'eval/after' / videos}")
    lines.append(f"Report:    {run / 'report.html'}")
    lines.append(f"Model:     {run / 'latest/merged'}")
    best = best_save(kept_saves(run)) if (run / "best").exists() else None
    info = read_save_info(best) if best else None
    if info and info.validation is not None:
        score = f"{info.validation:.1%} in validation"
        lines.append(f"Best:      {run / 'best'}, of iteration {info.iteration}, with {score}")
    return "\n".join(lines)


def describe_evaluation(results: dict[str, Any], out: Path) -> str:
    lines = []
    for suite in results["suites"]:
        if suite.get("benchmark"):
            lines += _describe_benchmark(suite["benchmark"])
        else:
            tasks = [task for task in results["tasks"] if task["suite"] == suite["suite"]]
            lines += [f"{task['successes']:>4} of {task['episodes']}  {task['instruction']}" for task in tasks]
        lines.append(f"Success on {suite['suite']}: {describe(suite)}")
        if results["videos"]:
            lines.append(f"Videos: {out / suite['folder'] / 'videos'}")
    if len(results["suites"]) > 1:
        lines.append(f"Success on all: {describe(results)}")
    failures = [f"{len(kind.episodes):>4}  {kind.description}" for kind in sort_failures(results)]
    if failures:
        lines += ["Failures, by how far they got:", *failures]
    if results.get("trained_on_perturbations"):
        lines.append(describe_perturbations(results["trained_on_perturbations"]))
    lines.append(f"Report: {out / 'report.html'}")
    return "\n".join(lines)


def _describe_benchmark(benchmark: dict[str, Any]) -> list[str]:
    by_kind = benchmark["table"][0]["kinds"]
    lines = [f"{kind:>12}  {describe(by_kind[kind])}" for kind in benchmark["kinds"] if kind in by_kind]
    return [describe_coverage(benchmark), *lines]


def describe_iteration(metrics: Mapping[str, float], last_iteration: int) -> str:
    text = f"Iteration {metrics['iteration']}/{last_iteration}: "
    if metrics["faults"] == metrics["episodes"] and not metrics["optimizer_steps"]:
        return f"{text}no update (in every episode, the simulator broke down or the robot was lost)"
    text += f"success {metrics['success_rate']:.0%}"
    if _has_other_rewards(metrics):
        text += f", reward {metrics['reward']:.3g}"
    if not metrics["optimizer_steps"]:
        return f"{text}, no update ({_explain_no_update(metrics)})"

    if "entropy" in metrics:
        text += f", entropy {metrics['entropy']:.2f}"
    seconds = metrics["collect_seconds"] + metrics["update_seconds"]
    text += f", {seconds:.1f} s"
    if metrics.get("critic_warmup"):
        text += " (critic warmup)"
    return text


def describe_validation(success_rate: float, episodes: int, iterations_done: int) -> str:
    summary = summarize_counts(round(success_rate * episodes), episodes)
    return f"Validation after {iterations_done} iterations: {describe(summary)}"


def explain_stall(metrics: Mapping[str, float], stalled_iterations: int, run: Path) -> str:
    """Say why a run has had nothing to learn from, judging by its last iteration's metrics, and what to try."""
    if metrics["faults"] > metrics["episodes"] / 2:
        advice = "The simulator broke down in most episodes. Check the scene."
    elif not metrics["optimizer_steps"] and not _kept_no_group(metrics):
        advice = "No gradient was finite. Check algo.loss, and lower learner.lr."
    elif _has_other_rewards(metrics):
        advice = f"The rewards do not tell attempts apart. Check the reward/ keys in {run / 'metrics.jsonl'}."
    elif metrics["success_rate"] > 0.5:
        advice = f"The policy nearly always succeeds. To finish here, set run.iterations={metrics['iteration']}."
    else:
        advice = (
            f"The policy hardly ever succeeds. Watch the videos and model_view.png in {run / 'eval/before'}. Check "
            "policy.stats_key, the cameras and the step limit; or start from more imitation, or add a reward.function."
        )
    return (
        f"There was nothing to learn from for {stalled_iterations} iterations. {advice} "
        "To go on, set run.patience=null."
    )


def _explain_no_update(metrics: Mapping[str, float]) -> str:
    if metrics.get("replay_warmup"):
        return "the replay buffer is still filling"
    if _kept_no_group(metrics):
        return "no group had mixed outcomes"
    return "no gradient was finite"


def _has_other_rewards(metrics: Mapping[str, float]) -> bool:
    """The rewards are listed by source only if success is not the only one."""
    return "reward/success" in metrics


def _kept_no_group(metrics: Mapping[str, float]) -> bool:
    return metrics.get("groups_kept") == 0
