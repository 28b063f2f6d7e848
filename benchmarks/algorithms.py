"""Each estimator, loss and reward on the quickstart's tasks: one imitation start, one simulator budget, three seeds.

python -m benchmarks.algorithms [FOLDER]
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import TRAIN_VLA, Results, cores, imitation_start, timed
from vla_rl.checkpoint.run_folder import read_metrics
from vla_rl.files import read_json

BUDGET = ["run.iterations=25", "rollout.episodes=192"]
ONE_CORE = ["run.threads=1", "env.workers=1", "env.episodes_per_worker=64", "eval.videos=0", "run.save_every=100"]
METHODS = {
    "PPO": [],
    "PPO, separate critic": ["critic.separate=true"],
    "GRPO": ["algo.name=grpo"],
    "RLOO": ["algo.name=rloo"],
    "GPG, with its own loss": ["algo.name=gpg", "algo.loss=gpg"],
    "PPO, SAPO loss": ["algo.loss=sapo"],
    "PPO, clip-cov loss": ["algo.loss=clip_cov"],
    "PPO, KL-cov loss": ["algo.loss=kl_cov"],
    "PRIME": ["algo.name=prime"],
    "PPO on the learned reward alone": ["reward.success=0", "reward.model={folder}/reward"],
}


def learn_reward(folder: Path, start: list[str]) -> dict[str, float]:
    """From 900 of the starting policy's own episodes."""
    command = TRAIN_VLA.with_name("vla-rl")
    if not (folder / "rollouts").exists():
        labelled = ["demos.source=policy", "demos.keep=all", "demos.episodes=300"]
        timed([command, "collect", "quickstart", *start, *labelled, "--out", folder / "rollouts"])
    settings = ["sft.steps=1000", "sft.lr=5e-3", "run.threads=1"]
    timed([command, "train-reward", folder / "rollouts", "quickstart", *start, *settings, "--out", folder / "reward"])
    return read_json(folder / "reward" / "reward_model.json")["validation"]


def learn(run: Path, settings: list[str]) -> dict[str, float]:
    shutil.rmtree(run, ignore_errors=True)
    seconds = timed([TRAIN_VLA, *settings, *BUDGET, *ONE_CORE, f"run.dir={run}"])["seconds"]
    rates = {name: read_json(run / "eval" / name / "results.json")["success_rate"] for name in ("before", "after")}
    return rates | {"seconds": seconds, "env_steps": sum(line["env_steps"] for line in read_metrics(run))}


def main(folder: Path) -> None:
    results, start = Results(folder), [f"policy.path={imitation_start(folder)}"]
    judged = results.get("reward", partial(learn_reward, folder, start))
    print(f"The reward model judges {judged['accuracy']:.0%} of {judged['episodes']:.0f} held-out episodes rightly.\n")
    print("| Method | Before | Seed 0 | Seed 1 | Seed 2 | Mean | Simulator steps |\n|---|---|---|---|---|---|---|")

    def row(method: str, seed: int) -> dict[str, float]:
        settings = [*start, *(word.format(folder=folder) for word in METHODS[method]), f"run.seed={seed}"]
        return results.get(f"{method} {seed}", partial(learn, folder / f"{method} {seed}", settings))

    with ThreadPoolExecutor(cores()) as pool:
        for method, runs in {name: pool.map(partial(row, name), range(3)) for name in METHODS}.items():
            rows = list(runs)
            rates = [rows[0]["before"], *(one["after"] for one in rows), fmean(one["after"] for one in rows)]
            steps = fmean(one["env_steps"] for one in rows)
            print(f"| {method} | {' | '.join(f'{rate:.1%}' for rate in rates)} | {steps / 1000:.0f}k |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-algorithms"))
