"""Twenty `kill -9`s at random moments and two frozen processes. Does each run still end with the same weights?

python -m benchmarks.faults [FOLDER]
"""

import random
import shutil
import time
from collections import Counter
from contextlib import closing
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import (
    Measurement,
    Results,
    folder_argument,
    make_base_policy,
    print_header,
    print_row,
    yes_or_no,
)
from tests.support.faults import TrainingProcess


class Scenario(NamedTuple):
    ranks: int
    faults: list[str]  # the kinds that `TrainingProcess.inject_fault` takes


SETTINGS = [
    "run.iterations=40",
    "run.save_every=2",
    "run.threads=1",
    "rollout.episodes=12",
    "env.workers=1",
    "eval.episodes=2",
    "eval.videos=0",
    "faults.simulator_timeout_s=15",
    "faults.heartbeat_timeout_s=20",
]
SCENARIOS = [
    Scenario(ranks=1, faults=["driver"] * 3 + ["simulator"] * 3),
    Scenario(ranks=1, faults=["save"] * 3 + ["frozen simulator"]),
    Scenario(ranks=2, faults=["rank"] * 3 + ["simulator"] * 2 + ["driver"]),
    Scenario(ranks=2, faults=["rank"] * 2 + ["save"] * 2 + ["driver", "frozen rank"]),
]


def train_with_faults(run: Path, base: Path, scenario: Scenario, seed: int) -> Measurement:
    """Inject the scenario's faults in a random order, a few iterations apart."""
    shutil.rmtree(run, ignore_errors=True)
    rng = random.Random(seed)
    settings = [*SETTINGS, f"policy.path={base}", f"learner.ranks={scenario.ranks}"]

    started = time.monotonic()
    with closing(TrainingProcess(run, settings)) as training:
        for kind in rng.sample(scenario.faults, len(scenario.faults)):
            training.advance(rng.randint(2, 4))
            time.sleep(rng.uniform(0, 0.5))
            training.inject_fault(kind, rng)
        weights = sha256(training.finish()).hexdigest()
        return {"weights": weights, "leftovers": len(training.leftovers()), "seconds": time.monotonic() - started}


def main(folder: Path) -> None:
    results = Results(folder)
    base = make_base_policy(folder)

    def measure(name: str, scenario: Scenario, seed: int) -> Measurement:
        return results.get(name, partial(train_with_faults, folder / name, base, scenario, seed))

    print_header("Ranks", "Faults", "Same weights", "Processes and shared memory left")
    for seed, scenario in enumerate(SCENARIOS):
        without_faults = measure(f"unharmed-{scenario.ranks}", Scenario(scenario.ranks, faults=[]), seed=0)
        with_faults = measure(f"harmed-{seed}", scenario, seed)
        faults = ", ".join(f"{count} {kind}" for kind, count in Counter(scenario.faults).items())
        same_weights = with_faults["weights"] == without_faults["weights"]
        print_row(scenario.ranks, faults, yes_or_no(same_weights), with_faults["leftovers"])


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-faults"))
