"""Simulator steps to 85% held-out success: the recipe quickstart_frugal against GRPO, from one imitation start.

python -m benchmarks.efficiency [FOLDER]

GRPO is tuned on seed 0, over settings that include the recipe's own. The best then runs with two more seeds.
"""

import math
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import Results, imitation_start
from benchmarks.learning import configure, measure_all, success, train_until

GOAL, LIMIT = 0.85, 60_000
GRPO = [  # episodes an iteration, group size, learning rate, epochs
    {
        "algo.name": "grpo",
        "rollout.episodes": episodes,
        "algo.group_size": size,
        "learner.lr": lr,
        "learner.epochs": epochs,
    }
    for episodes, size, lr, epochs in [(32, 4, 4e-4, 4), (64, 4, 8e-4, 4), (64, 8, 8e-4, 4), (128, 4, 1.5e-3, 4)]
]


def steps_to_goal(run: Path, settings: dict[str, object]) -> dict[str, float]:
    """It is evaluated after every 3000 steps or 15% more, whichever is longer. A run that misses counts as `LIMIT`."""
    shutil.rmtree(run, ignore_errors=True)
    config, iteration, steps = configure("quickstart_frugal", settings), 0, 0
    while steps < LIMIT:
        pace = steps / iteration if iteration else config.rollout.episodes * config.rollout.max_steps
        iteration += math.ceil(max(3000, 0.15 * steps) / pace)
        steps = train_until(config, run, iteration)
        if success(config, run / "latest/merged", GOAL) >= GOAL:
            return {"steps": min(steps, LIMIT)}
    return {"steps": LIMIT}


def main(folder: Path) -> None:
    results, base = Results(folder), imitation_start(folder)

    def measure(*runs: tuple[dict[str, object], int]) -> list[float]:
        jobs = {}
        for keys, seed in runs:
            name = " ".join(map(str, [*(keys.values() or ["recipe"]), "seed", seed]))
            jobs[name] = partial(steps_to_goal, folder / name, keys | {"policy.path": base, "run.seed": seed})
        return [row["steps"] for row in measure_all(results, jobs)]

    tuning = measure(*((keys, 0) for keys in GRPO))
    for keys, steps in zip(GRPO, tuning, strict=True):
        print(keys, steps)
    best = GRPO[tuning.index(min(tuning))]
    found = measure(*((keys, seed) for keys in (best, {}) for seed in range(3)))
    print("\n| | Seed 0 | Seed 1 | Seed 2 | Mean |\n|---|---|---|---|---|")
    for name, steps in (("GRPO, tuned", found[:3]), ("`quickstart_frugal`", found[3:])):
        print(f"| {name} | {' | '.join(f'{one:,.0f}' for one in [*steps, fmean(steps)])} |")
    print(f"\nThe recipe takes {sum(found[3:]) / sum(found[:3]):.0%} of GRPO's steps.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-efficiency"))
