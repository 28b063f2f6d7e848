"""Each estimator, loss and reward on the quickstart's tasks: one imitation start, one simulator budget, three seeds.

python -m benchmarks.algorithms [FOLDER]
"""

import shutil
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from benchmarks.common import TRAIN_VLA, Results, imitation_start, timed
from benchmarks.learning import configure, measure_all, success, train_until
from vla_rl.files import read_json

ITERATIONS, BUDGET = 12, {"rollout.episodes": 96, "rollout.max_steps": 24, "learner.lr": 1e-3}
METHODS = {
    "PPO": {},
    "PPO, separate critic": {"critic.separate": True},
    "GRPO": {"algo.name": "grpo"},
    "RLOO": {"algo.name": "rloo"},
    "GPG": {"algo.name": "gpg"},
    "GPG, with its loss": {"algo.name": "gpg", "algo.loss": "gpg"},
    "The same, in one step": {"algo.name": "gpg", "algo.loss": "gpg", "learner.epochs": 1, "learner.minibatches": 1},
    "PPO, GPG loss": {"algo.loss": "gpg"},
    "PPO, SAPO loss": {"algo.loss": "sapo"},
    "PPO, clip-cov loss": {"algo.loss": "clip_cov"},
    "PPO, KL-cov loss": {"algo.loss": "kl_cov"},
    "PRIME": {"algo.name": "prime"},
}


def learn_reward(folder: Path, base: Path) -> dict[str, float]:
    """From 450 of the starting policy's own episodes."""
    command, settings = TRAIN_VLA.with_name("vla-rl"), ["quickstart", f"policy.path={base}", "env.max_steps=24"]
    if not (folder / "rollouts").exists():
        labelled = ["demos.source=policy", "demos.keep=all", "demos.episodes=150"]
        timed([command, "collect", *settings, *labelled, "--out", folder / "rollouts"])
    timed([command, "train-reward", folder / "rollouts", *settings, "sft.steps=300", "--out", folder / "reward"])
    return read_json(folder / "reward" / "reward_model.json")["validation"]


def learn(run: Path, settings: dict[str, object]) -> dict[str, float]:
    shutil.rmtree(run, ignore_errors=True)
    config = configure("quickstart", settings)
    return {"steps": train_until(config, run, ITERATIONS), "success": success(config, run / "latest/merged")}


def main(folder: Path) -> None:
    results, base = Results(folder), imitation_start(folder)
    start = results.get("start", lambda: {"success": success(configure("quickstart", {}), base)})["success"]
    judged = results.get("reward", partial(learn_reward, folder, base))
    print(f"Start: {start:.1%}. The reward model is right on {judged['accuracy']:.0%} of its held-out episodes.")
    print("\n| Method | Seed 0 | Seed 1 | Seed 2 | Mean | Simulator steps |\n|---|---|---|---|---|---|")
    methods = METHODS | {"PPO on the learned reward alone": {"reward.success": 0, "reward.model": folder / "reward"}}
    jobs = {
        f"{name} {seed}": partial(
            learn, folder / f"{name} {seed}", BUDGET | keys | {"policy.path": base, "run.seed": seed}
        )
        for name, keys in methods.items()
        for seed in range(3)
    }
    measured = measure_all(results, jobs)
    for name in methods:
        rows = list(islice(measured, 3))
        rates, steps = [row["success"] for row in rows], fmean(row["steps"] for row in rows)
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in [*rates, fmean(rates)])} | {steps:,.0f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-algorithms"))
