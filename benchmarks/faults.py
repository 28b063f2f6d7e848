"""Twenty `kill -9`s at random moments and two frozen processes. Does each run still end with the same weights?

python -m benchmarks.faults [FOLDER]
"""

import random
import shutil
import sys
import time
from contextlib import closing
from functools import partial
from hashlib import sha256
from pathlib import Path

from benchmarks.common import Results, imitation_start
from tests.support.faults import Victim

ITERATIONS = 40
SETTINGS = ["rollout.episodes=12", "run.save_every=2", "run.threads=1", "env.workers=1", "eval.episodes=2"]
SETTINGS += ["eval.videos=0", "faults.simulator_timeout_s=15", "faults.heartbeat_timeout_s=20"]
RUNS = [
    (1, ["driver"] * 3 + ["simulator"] * 3),
    (1, ["save"] * 3 + ["frozen simulator"]),
    (2, ["rank"] * 3 + ["simulator"] * 2 + ["driver"]),
    (2, ["rank"] * 2 + ["save"] * 2 + ["driver", "frozen rank"]),
]


def measure(run: Path, base: Path, ranks: int, kinds: list[str], seed: int) -> dict[str, object]:
    shutil.rmtree(run, ignore_errors=True)
    rng, started = random.Random(seed), time.monotonic()
    settings = [*SETTINGS, f"policy.path={base}", f"learner.ranks={ranks}", f"run.iterations={ITERATIONS}"]
    with closing(Victim(run, settings)) as victim:
        for kind in rng.sample(kinds, len(kinds)):
            victim.advance(rng.randint(2, 4))
            time.sleep(rng.uniform(0, 0.5))
            victim.strike(kind, rng)
        weights = sha256(victim.finish()).hexdigest()
        return {"weights": weights, "leftovers": len(victim.leftovers()), "seconds": time.monotonic() - started}


def main(folder: Path) -> None:
    results, base = Results(folder), imitation_start(folder)
    print("| Ranks | Faults | Same weights | Processes and shared memory left |\n|---|---|---|---|")
    for seed, (ranks, kinds) in enumerate(RUNS):
        unharmed = results.get(f"unharmed-{ranks}", partial(measure, folder / f"unharmed-{ranks}", base, ranks, [], 0))
        row = results.get(f"harmed-{seed}", partial(measure, folder / f"harmed-{seed}", base, ranks, kinds, seed))
        faults = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
        same = "yes" if row["weights"] == unharmed["weights"] else "NO"
        print(f"| {ranks} | {faults} | {same} | {row['leftovers']} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-faults"))
