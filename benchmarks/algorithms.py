"""Each estimator, loss and reward on the quickstart's tasks: one imitation start, one simulator budget, three seeds.

python -m benchmarks.algorithms [FOLDER]
"""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from benchmarks.common import (
    VLA_RL,
    Measurement,
    Results,
    folder_argument,
    make_base_policy,
    print_header,
    print_row,
    run_command,
)
from benchmarks.learning import Settings, configure_one_core, greedy_success_rate, measure_in_parallel, train_until
from vla_rl.files import read_json

ITERATIONS = 12
SEEDS = (0, 1, 2)
BUDGET = {"rollout.episodes": 96, "rollout.max_steps": 24, "learner.lr": 1e-3}
METHODS: dict[str, Settings] = {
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


def evaluate_base(base: Path) -> Measurement:
    config = configure_one_core("quickstart", {})
    return {"success": greedy_success_rate(config, base)}


def train_reward_model(base: Path, rollouts: Path, out: Path) -> Measurement:
    """Train a reward model on 450 of the starting policy's own episodes, and return its validation metrics."""
    settings = ["quickstart", f"policy.path={base}", "env.max_steps=24"]
    if not rollouts.exists():
        own_episodes = ["demos.source=policy", "demos.keep=all", "demos.episodes=150"]
        run_command([VLA_RL, "collect", *settings, *own_episodes, "--out", rollouts])
    run_command([VLA_RL, "train-reward", rollouts, *settings, "sft.steps=300", "--out", out])
    return read_json(out / "reward_model.json")["validation"]


def train_and_evaluate(run: Path, settings: Settings) -> Measurement:
    shutil.rmtree(run, ignore_errors=True)
    config = configure_one_core("quickstart", settings)
    steps = train_until(config, run, ITERATIONS)
    return {"steps": steps, "success": greedy_success_rate(config, run / "latest/merged")}


def main(folder: Path) -> None:
    results = Results(folder)
    base = make_base_policy(folder)
    reward_model = folder / "reward"
    base_rate = results.get("start", partial(evaluate_base, base))["success"]
    accuracy = results.get("reward", partial(train_reward_model, base, folder / "rollouts", reward_model))["accuracy"]
    print(f"Start: {base_rate:.1%}. The reward model is right on {accuracy:.0%} of its held-out episodes.\n")

    methods = METHODS | {"PPO on the learned reward alone": {"reward.success": 0, "reward.model": reward_model}}
    jobs = {}
    for method, method_settings in methods.items():
        for seed in SEEDS:
            name = f"{method} {seed}"
            settings = {**BUDGET, **method_settings, "policy.path": base, "run.seed": seed}
            jobs[name] = partial(train_and_evaluate, folder / name, settings)

    print_header("Method", *(f"Seed {seed}" for seed in SEEDS), "Mean", "Simulator steps")
    measurements = measure_in_parallel(results, jobs)
    for method in methods:
        runs = list(islice(measurements, len(SEEDS)))
        rates = [run["success"] for run in runs]
        mean_steps = fmean(run["steps"] for run in runs)
        print_row(method, *(f"{rate:.1%}" for rate in rates), f"{fmean(rates):.1%}", f"{mean_steps:,.0f}")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-algorithms"))
