"""Simulator steps to 85% held-out success: the recipe quickstart_frugal against GRPO, from one imitation start.

python -m benchmarks.efficiency [FOLDER]

GRPO is tuned on seed 0, with the recipe's short episodes. The best then runs with two more seeds.
"""

import math
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import Results, imitation_start
from benchmarks.learning import configure, measure_all, success, train_until

GOAL, TUNING_LIMIT, LIMIT = 0.85, 60_000, 120_000
KNOBS = (
    "rollout.episodes", "algo.group_size", "learner.lr",
    "learner.epochs", "learner.minibatches", "rollout.keep_iterations",
)  # fmt: skip
GRPO = [
    {"algo.name": "grpo"} | dict(zip(KNOBS, values, strict=True))
    for values in [
        (32, 4, 4e-4, 4, 2, 1),
        (64, 4, 8e-4, 4, 2, 1),
        (64, 8, 8e-4, 4, 2, 1),
        (64, 4, 8e-4, 2, 3, 3),
        (128, 4, 1.5e-3, 4, 2, 1),
        (256, 4, 2.5e-3, 4, 2, 1),
    ]
]


def steps_to_goal(run: Path, settings: dict[str, object], limit: int) -> dict[str, float]:
    """It is evaluated after every 3000 steps or 15% more, whichever is longer. A run that misses counts as `limit`."""
    shutil.rmtree(run, ignore_errors=True)
    config, iteration, steps = configure("quickstart_frugal", settings), 0, 0
    while steps < limit:
        pace = steps / iteration if iteration else config.rollout.episodes * config.rollout.max_steps
        iteration += math.ceil(max(3000, 0.15 * steps) / pace)
        steps = train_until(config, run, iteration)
        if success(config, run / "latest/merged", GOAL) >= GOAL:
            return {"steps": min(steps, limit)}
    return {"steps": limit}


def main(folder: Path) -> None:
    results, base = Results(folder), imitation_start(folder)

    def measure(limit: int, *runs: tuple[dict[str, object], int]) -> list[float]:
        jobs = {}
        for keys, seed in runs:
            name = " ".join(map(str, [*(keys.values() or ["recipe"]), "seed", seed]))
            jobs[name] = partial(steps_to_goal, folder / name, keys | {"policy.path": base, "run.seed": seed}, limit)
        return [row["steps"] for row in measure_all(results, jobs)]

    tuning = measure(TUNING_LIMIT, *((keys, 0) for keys in GRPO))
    for keys, steps in zip(GRPO, tuning, strict=True):
        print(keys, steps)
    best = GRPO[tuning.index(min(tuning))]
    found = measure(LIMIT, *((keys, seed) for keys in (best, {}) for seed in range(3)))
    print("\n| | Seed 0 | Seed 1 | Seed 2 | Mean |\n|---|---|---|---|---|")
    for name, steps in (("GRPO, tuned", found[:3]), ("`quickstart_frugal`", found[3:])):
        print(f"| {name} | {' | '.join(f'{one:,.0f}' for one in [*steps, fmean(steps)])} |")
    print(f"\nThe recipe takes {sum(found[3:]) / sum(found[:3]):.0%} of GRPO's steps.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-efficiency"))
