"""RL with perturbations against plain RL on tabletop, at equal simulator steps.

python -m benchmarks.robustness [FOLDER]

Both start from the seed's own policy, which imitated clean demonstrations. Every step resumes.
"""

import json
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import Measurement, Results, folder_argument, make_base_policy, print_header, print_row
from benchmarks.learning import ONE_CORE, configure_one_core, measure_in_parallel, train_until
from vla_rl import api
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.display import Silent

SEEDS = (0, 1, 2)
SIMULATOR_STEPS = 900_000
STEP_LIMIT = 40  # of the quickstart's tasks
PERTURB = {
    "camera_angle": 45,
    "camera_distance": 0.3,
    "camera_aim": 8,
    "light": 0.7,
    "color": 0.5,
    "noise": 30,
    "blur": 6,
    "arm": 0.1,
}
TRAINING = {"plain": {}, "perturbed": PERTURB}
STRONGER = {key: round(1.4 * limit, 2) for key, limit in PERTURB.items()}  # about the most that the keys allow
EPISODES = {"clean": {}, "perturbed": PERTURB, "stronger": STRONGER}


def train_for_steps(folder: Path, seed: int, training: str) -> Measurement:
    """Stop at the first iteration that reaches the budget, and evaluate."""
    run = folder / training
    settings = {"policy.path": folder / "base", "run.seed": seed, "env.perturb": TRAINING[training]}
    config = configure_one_core("quickstart", settings)
    most_steps_an_iteration = config.rollout.episodes * STEP_LIMIT
    iterations = len(read_metrics(run)) if (run / "latest").exists() else 0
    steps = train_until(config, run, max(1, iterations))
    while steps < SIMULATOR_STEPS:
        iterations = len(read_metrics(run)) + max(1, (SIMULATOR_STEPS - steps) // most_steps_an_iteration)
        steps = train_until(config, run, iterations)

    measurement = {"steps": steps, "iterations": iterations}
    for name, perturb in EPISODES.items():
        settings = {"env.perturb": perturb, "env.workers": ONE_CORE["env.workers"], "eval.videos": 0}
        results = api.evaluate(run / "latest/merged", run / name, settings, recipe="quickstart", display=Silent())
        measurement[name] = results["success_rate"]
    return measurement


def make_base(folder: Path, seed: int) -> Measurement:
    return {"path": str(make_base_policy(folder, seed))}


def main(folder: Path) -> None:
    results = Results(folder)
    folders = {seed: folder / f"seed-{seed}" for seed in SEEDS}
    for seed in SEEDS:
        results.get(f"base-{seed}", partial(make_base, folders[seed], seed))
    jobs = {
        f"{training}-{seed}": partial(train_for_steps, folders[seed], seed, training)
        for seed in SEEDS
        for training in TRAINING
    }
    measured = dict(zip(jobs, measure_in_parallel(results, jobs), strict=True))

    print(f"env.perturb={json.dumps(PERTURB)}\n")
    print_header(
        "Seed",
        "Steps: plain, perturbed",
        *(f"{name.capitalize()} episodes: plain, perturbed, change" for name in EPISODES),
    )
    for title, seeds in {**{seed: [seed] for seed in SEEDS}, "Mean": SEEDS}.items():
        cells = []
        for key in ("steps", *EPISODES):
            plain, perturbed = (fmean(measured[f"{training}-{seed}"][key] for seed in seeds) for training in TRAINING)
            rates = f"{plain:.1%}, {perturbed:.1%}, {100 * (perturbed - plain):+.1f}"
            cells.append(f"{plain:,.0f}, {perturbed:,.0f}" if key == "steps" else rates)
        print_row(title, *cells)


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-robustness"))
