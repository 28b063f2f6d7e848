"""The recipe `libero_goal_cpu`: its gain, what its renderer costs, whether it needs the instruction, and fewer chunks.

python -m benchmarks.libero_goal_cpu [FOLDER]

The seeds run side by side, and every step resumes.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.ablations import ablated_success_rate
from benchmarks.common import (
    TRAIN_VLA,
    Measurement,
    Results,
    folder_argument,
    print_header,
    print_row,
    run_command,
    run_in_new_process,
    run_vla_rl,
)
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config.recipes import load_config
from vla_rl.files import read_json

RECIPE = "libero_goal_cpu"
SEEDS = (0, 1)
CPU_EVALUATION = ("eval.renderer=cpu", "eval.videos=0")


def train(run: Path, *settings: str) -> Measurement:
    """The time is the whole run's only if it was not interrupted."""
    seconds = run_command([TRAIN_VLA, RECIPE, f"run.dir={run}", *settings])["seconds"]
    return {"minutes": seconds / 60, "training": fmean(line["success_rate"] for line in read_metrics(run))}


def success_rate(evaluation: Path) -> str:
    return f"{read_json(evaluation / 'results.json')['success_rate']:.1%}"


def paired_change(first: Path, second: Path, out: Path) -> str:
    shutil.rmtree(out, ignore_errors=True)
    run_vla_rl("compare", first, second, "eval.videos=0", "--out", out)
    comparison = read_json(out / "comparison.json")
    low, high = comparison["interval"]
    return f"{100 * comparison['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def with_wrong_instruction(model: Path) -> Measurement:
    return {"success": ablated_success_rate(load_config(RECIPE), model, wrong_instruction=True)}


def measure_seed(results: Results, folder: Path, seed: int) -> dict[str, str]:
    """Return the seed's column of the table."""
    run = folder / f"seed-{seed}"
    model = run / "latest/merged"
    before = run / "eval/before"
    after = run / "eval/after"
    whole = results.get(run.name, partial(train, run, f"run.seed={seed}"))

    with_cpu = folder / f"cpu-{seed}"
    run_vla_rl("eval", model, RECIPE, *CPU_EVALUATION, "--out", with_cpu)
    wrong = results.get(f"wrong-{seed}", partial(run_in_new_process, with_wrong_instruction, model))

    half_run = folder / f"half-{seed}"
    settings = (f"run.seed={seed}", f"policy.path={run / 'base'}", "learner.chunk_share=0.5", *CPU_EVALUATION)
    half = results.get(half_run.name, partial(train, half_run, *settings))
    half_after = half_run / "eval/after"

    comparison = folder / f"comparison-{seed}"
    return {
        "After imitation, with OpenGL": success_rate(before),
        "After PPO, with OpenGL": success_rate(after),
        "Paired gain": paired_change(before, after, comparison),
        "Minutes": f"{whole['minutes']:.0f}",
        "After PPO, with `cpu`": success_rate(with_cpu),
        "Paired change from `cpu` to OpenGL": paired_change(with_cpu, after, comparison),
        "With another task's instruction": f"{wrong['success']:.1%}",
        "After PPO on half of the chunks": success_rate(half_after),
        "Paired change from all chunks to half": paired_change(with_cpu, half_after, comparison),
        "Mean success in training: all chunks, half": f"{whole['training']:.1%}, {half['training']:.1%}",
    }


def main(folder: Path) -> None:
    results = Results(folder)
    with ThreadPoolExecutor(len(SEEDS)) as threads:
        columns = list(threads.map(partial(measure_seed, results, folder), SEEDS))
    print_header("", *(f"Seed {seed}" for seed in SEEDS))
    for title in columns[0]:
        print_row(title, *(column[title] for column in columns))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-libero-goal-cpu"))
