"""`learner.chunk_share` on the quickstart, against all chunks and against half as many epochs, for three seeds.

python -m benchmarks.fewer_chunks [FOLDER]
"""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from benchmarks.common import (
    Measurement,
    Results,
    folder_argument,
    make_base_policy,
    mean_in_training,
    print_header,
    print_row,
)
from benchmarks.learning import Settings, configure_one_core, greedy_success_rate, measure_in_parallel, train_until
from vla_rl.learner.micro_batch import MicroBatchRunner

SEEDS = (0, 1, 2)
METHODS: dict[str, Settings] = {
    "All chunks": {},
    "Half, drawn by advantage": {"learner.chunk_share": 0.5},
    "One epoch in place of two, in as many steps": {"learner.epochs": 1, "learner.minibatches": 8},
}


def train_and_evaluate(run: Path, settings: Settings) -> Measurement:
    """Count the rows that go through the network in the updates. Every row costs the same arithmetic."""
    row_counts = []
    score = MicroBatchRunner.score

    def counting_score(runner: MicroBatchRunner, batch: Any, *arguments: Any, **options: Any) -> Any:
        row_counts.append(len(batch))
        return score(runner, batch, *arguments, **options)

    shutil.rmtree(run, ignore_errors=True)
    config = configure_one_core("quickstart", settings)
    with patch.object(MicroBatchRunner, "score", counting_score):
        train_until(config, run, config.run.iterations)
    return {
        "rows": sum(row_counts),
        "training": mean_in_training(run, "success_rate"),
        "success": greedy_success_rate(config, run / "latest/merged"),
    }


def main(folder: Path) -> None:
    results = Results(folder)
    base = make_base_policy(folder)
    jobs = {}
    for method, method_settings in METHODS.items():
        for seed in SEEDS:
            name = f"{method} {seed}"
            settings = {**method_settings, "policy.path": base, "run.seed": seed}
            jobs[name] = partial(train_and_evaluate, folder / name, settings)

    print_header("Update", *(f"Seed {seed}" for seed in SEEDS), "Mean", "Mean in training", "Arithmetic")
    measurements = measure_in_parallel(results, jobs)
    runs_by_method = {method: list(islice(measurements, len(SEEDS))) for method in METHODS}
    all_rows = sum(run["rows"] for run in runs_by_method["All chunks"])
    for method, runs in runs_by_method.items():
        rates = [run["success"] for run in runs]
        training_rate = fmean(run["training"] for run in runs)
        share = sum(run["rows"] for run in runs) / all_rows
        print_row(method, *(f"{rate:.1%}" for rate in (*rates, fmean(rates), training_rate, share)))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-fewer-chunks"))
