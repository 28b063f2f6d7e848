"""What pretraining buys in `pretrained_cpu`: against the same network with random weights, and in unseen words.

python -m benchmarks.pretrained [FOLDER]

The demo and the first seed run alone, for their times. The other runs take a core each.
"""

import shutil
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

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
from benchmarks.learning import measure_in_parallel
from vla_rl.config.recipes import load_config
from vla_rl.folders import new_folder

RECIPE = "pretrained_cpu"
SEEDS = (0, 1)
ONE_CORE = ["run.threads=1", "env.workers=1"]
REWORDED_EPISODES = 20  # a task
# The instructions are "pick up the red block", and so on.
_OTHER_VERB = {"pick up": "lift", "block": "cube"}
_OTHER_COLOURS = {"red": "crimson", "green": "emerald", "blue": "navy"}
WORDINGS = {"Lift the red cube": _OTHER_VERB, "Pick up the crimson block": _OTHER_COLOURS}


def reword(replacements: dict[str, str], instruction: str) -> str:
    for old, new in replacements.items():
        instruction = instruction.replace(old, new)
    return instruction


def write_random_twin(name: str, out: Path) -> None:
    """Save the model as transformers initialises it, with its own processor."""
    torch.manual_seed(0)
    with new_folder(out) as folder:
        AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(name)).save_pretrained(folder)
        AutoProcessor.from_pretrained(name).save_pretrained(folder)


def time_run(recipe: str, run: Path) -> Measurement:
    shutil.rmtree(run, ignore_errors=True)  # a resumed run would not show its whole time
    return run_command([TRAIN_VLA, recipe, f"run.dir={run}"])


def measure(run: Path, model: str, seed: int) -> Measurement:
    """Train, unless the run is already finished, and evaluate in other words."""
    if not (run / "eval/after/results.json").exists():
        run_command([TRAIN_VLA, RECIPE, f"policy.path={model}", f"run.seed={seed}", f"run.dir={run}", *ONE_CORE])
    torch.set_num_threads(1)
    config = load_config(RECIPE, [*ONE_CORE, f"eval.episodes={REWORDED_EPISODES}"])
    rates = read_success_rates(run)
    for title, replacements in WORDINGS.items():
        rates[title] = ablated_success_rate(config, run / "latest/merged", reword=partial(reword, replacements))
    return rates


def main(folder: Path) -> None:
    results = Results(folder)
    seconds = results.get("time", partial(time_run, RECIPE, folder / f"pretrained-{SEEDS[0]}"))["seconds"]
    demo_seconds = results.get("demo's time", partial(time_run, "quickstart", folder / "demo"))["seconds"]

    models = {"pretrained": str(load_config(RECIPE).policy.path), "random": str(folder / "random model")}
    if not Path(models["random"]).exists():
        write_random_twin(models["pretrained"], Path(models["random"]))
    jobs = {
        f"{weights}-{seed}": partial(measure, folder / f"{weights}-{seed}", model, seed)
        for weights, model in models.items()
        for seed in SEEDS
    }
    rows = dict(zip(jobs, measure_in_parallel(results, jobs), strict=True))

    columns = ["before", "after", *WORDINGS]
    print_header("Weights", "Seed", "Before RL", "After", *WORDINGS)
    for weights in models:
        own_rows = [rows[f"{weights}-{seed}"] for seed in SEEDS]
        for seed, row in zip(SEEDS, own_rows, strict=True):
            print_row(weights, seed, *(f"{row[column]:.1%}" for column in columns))
        print_row(weights, "mean", *(f"{fmean(row[column] for row in own_rows):.1%}" for column in columns))
    print(f"\n{RECIPE} takes {seconds:.0f} s, {seconds / demo_seconds:.1f} times the demo's {demo_seconds:.0f} s.")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-pretrained"))
