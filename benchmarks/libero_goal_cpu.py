"""The recipe `libero_goal_cpu`: its gain, what its renderer costs, and whether it needs the instruction.

python -m benchmarks.libero_goal_cpu [FOLDER]

The seeds run side by side, and every step resumes. The minutes are those since the last interruption.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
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
    run_command,
    run_in_new_process,
    run_vla_rl,
)
from vla_rl.config.recipes import load_config
from vla_rl.files import read_json

RECIPE = "libero_goal_cpu"
SEEDS = (0, 1)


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
    usage = results.get(run.name, partial(run_command, [TRAIN_VLA, RECIPE, f"run.dir={run}", f"run.seed={seed}"]))

    with_cpu = folder / f"cpu-{seed}"
    run_vla_rl("eval", model, RECIPE, "eval.renderer=cpu", "eval.videos=0", "--out", with_cpu)
    wrong = results.get(f"wrong-{seed}", partial(run_in_new_process, with_wrong_instruction, model))

    comparison = folder / f"comparison-{seed}"
    return {
        "After imitation, with OpenGL": success_rate(before),
        "After PPO, with OpenGL": success_rate(after),
        "Paired gain": paired_change(before, after, comparison),
        "Minutes": f"{usage['seconds'] / 60:.0f}",
        "After PPO, with `cpu`": success_rate(with_cpu),
        "Paired change from `cpu` to OpenGL": paired_change(with_cpu, after, comparison),
        "With another task's instruction": f"{wrong['success']:.1%}",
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
