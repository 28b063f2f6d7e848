"""The quickstart by PPO and by GRPO for three seeds, and whether the result needs its images and its instruction.

python -m benchmarks.quickstart [FOLDER]
"""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.ablations import ablated_success_rate
from benchmarks.common import (
    TRAIN_VLA,
    Measurement,
    Results,
    folder_argument,
    print_header,
    print_row,
    read_success_rates,
    run_command,
)
from vla_rl.config.recipes import load_config

ALGORITHMS = ("ppo", "grpo")
SEEDS = (0, 1, 2)


def measure(run: Path, algorithm: str, seed: int) -> Measurement:
    shutil.rmtree(run, ignore_errors=True)  # a resumed run would not show its whole time
    usage = run_command([TRAIN_VLA, "quickstart", f"algo.name={algorithm}", f"run.seed={seed}", f"run.dir={run}"])
    config = load_config("quickstart")
    model = run / "latest/merged"
    return {
        **read_success_rates(run),
        "blank": ablated_success_rate(config, model, blank_images=True),
        "swapped": ablated_success_rate(config, model, wrong_instruction=True),
        "seconds": usage["seconds"],
    }


def main(folder: Path) -> None:
    results = Results(folder)
    print_header("Algorithm", "Seed", "Before", "After", "Gain", "Images blanked", "Another instruction", "Time")
    for algorithm in ALGORITHMS:
        for seed in SEEDS:
            name = f"{algorithm}-{seed}"
            row = results.get(name, partial(measure, folder / name, algorithm, seed))
            gain_points = 100 * (row["after"] - row["before"])
            print_row(
                algorithm.upper(),
                seed,
                f"{row['before']:.1%}",
                f"{row['after']:.1%}",
                f"{gain_points:.1f}",
                f"{row['blank']:.1%}",
                f"{row['swapped']:.1%}",
                f"{row['seconds']:.0f} s",
            )


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-quickstart"))
