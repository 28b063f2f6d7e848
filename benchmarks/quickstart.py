"""The quickstart by PPO and by GRPO for three seeds, and whether the result needs its images and its instruction.

python -m benchmarks.quickstart [FOLDER]

It is the sweep of docs/studies.md.
"""

from functools import partial
from pathlib import Path

from benchmarks.ablations import ablated_success_rate
from benchmarks.common import (
    Measurement,
    Results,
    folder_argument,
    print_header,
    print_row,
    read_success_rates,
    run_vla_rl,
)
from vla_rl.config.recipes import load_config

ALGORITHMS = ("ppo", "grpo")
SEEDS = ("0", "1", "2")


def measure(run: Path) -> Measurement:
    config = load_config("quickstart")
    model = run / "latest/merged"
    return {
        **read_success_rates(run),
        "blank": ablated_success_rate(config, model, blank_images=True),
        "swapped": ablated_success_rate(config, model, wrong_instruction=True),
    }


def main(folder: Path) -> None:
    results = Results(folder)
    sweep = folder / "ppo-or-grpo"
    axes = ["--over", f"algo.name={','.join(ALGORITHMS)}", "--over", f"run.seed={','.join(SEEDS)}"]
    run_vla_rl("sweep", "quickstart", "eval.every=10", *axes, "--out", sweep)

    print_header("Algorithm", "Seed", "Before", "After", "Gain", "Images blanked", "Another instruction")
    for algorithm in ALGORITHMS:
        for seed in SEEDS:
            name = f"algo.name={algorithm},run.seed={seed}"
            row = results.get(name, partial(measure, sweep / "runs" / name))
            gain_points = 100 * (row["after"] - row["before"])
            print_row(
                algorithm.upper(),
                seed,
                f"{row['before']:.1%}",
                f"{row['after']:.1%}",
                f"{gain_points:.1f}",
                f"{row['blank']:.1%}",
                f"{row['swapped']:.1%}",
            )


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-quickstart"))
