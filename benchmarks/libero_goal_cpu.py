"""The recipe `libero_goal_cpu`: its gain, what its renderer costs, and whether it needs the instruction or all chunks.

python -m benchmarks.libero_goal_cpu [FOLDER]

The seeds run side by side, and every step resumes. The minutes are those since the last interruption.
"""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.ablations import ablated_success_rate
from benchmarks.common import (
    TRAIN_VLA,
    Measurement,
    Results,
    folder_argument,
    mean_in_training,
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
CHUNK_SHARE = 0.45  # leaves room for longer episodes within half of the arithmetic

Column = dict[str, str]  # a seed's cells, by the titles of their rows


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


def measure_recipe(results: Results, folder: Path, seed: int) -> Column:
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


def measure_fewer_chunks(folder: Path, seed: int) -> Column:
    """Run PPO again from the seed's imitated policy, on a share of the chunks."""
    all_chunks = folder / f"seed-{seed}"
    fewer_chunks = folder / f"fewer-chunks-{seed}"
    start = [f"run.dir={fewer_chunks}", f"run.seed={seed}", f"policy.path={all_chunks / 'base'}"]
    run_vla_rl("train", RECIPE, *start, f"learner.chunk_share={CHUNK_SHARE}", "eval.renderer=cpu", "eval.videos=0")

    all_chunks_evaluation = folder / f"cpu-{seed}"
    evaluation = fewer_chunks / "eval/after"
    step_ratio = mean_in_training(fewer_chunks, "env_steps") / mean_in_training(all_chunks, "env_steps")
    return {
        "All chunks": success_rate(all_chunks_evaluation),
        "Fewer chunks": success_rate(evaluation),
        "Paired change": paired_change(all_chunks_evaluation, evaluation, folder / f"comparison-{seed}"),
        "Mean in training, all chunks": f"{mean_in_training(all_chunks, 'success_rate'):.1%}",
        "Mean in training, fewer chunks": f"{mean_in_training(fewer_chunks, 'success_rate'):.1%}",
        "Arithmetic, estimated": f"{CHUNK_SHARE * step_ratio:.0%}",
    }


def print_table(measure_seed: Callable[[int], Column]) -> None:
    with ThreadPoolExecutor(len(SEEDS)) as threads:
        columns = list(threads.map(measure_seed, SEEDS))
    print_header("", *(f"Seed {seed}" for seed in SEEDS))
    for title in columns[0]:
        print_row(title, *(column[title] for column in columns))


def main(folder: Path) -> None:
    print_table(partial(measure_recipe, Results(folder), folder))
    print()
    print_table(partial(measure_fewer_chunks, folder))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-libero-goal-cpu"))
