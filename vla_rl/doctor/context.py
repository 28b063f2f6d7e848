"""What the doctor's checks share."""

from dataclasses import dataclass, field
from pathlib import Path

from vla_rl.config.schema import Config
from vla_rl.doctor.disk_space import SaveSize
from vla_rl.learner.memory_estimate import MemoryEstimate
from vla_rl.run_spec import RunSpec
from vla_rl.sim.protocol import Suite


@dataclass(repr=False, eq=False)
class CheckContext:
    """The recipe under examination, and what earlier checks found. `runner` lists which check needs which."""

    config: Config
    run: Path  # the run's folder, which no check writes to
    scratch: Path  # a temporary folder

    # Set by the `suite` check.
    suite: Suite = field(init=False)
    tasks: list[int] = field(init=False, default_factory=list)  # empty if it failed

    # Set by the `checkpoint` check. The checks that can do without a checkpoint find None here if it failed.
    spec: RunSpec | None = None

    # Set by the `memory` check.
    chunk_size: int = field(init=False)  # how many actions are executed for each observation
    save_size: SaveSize = field(init=False)
    memory: MemoryEstimate = field(init=False)

    # Set by the `batches` check: the most rows, one for each chunk, that an iteration can collect.
    max_rows: int = field(init=False)

    # Set by the `trial` check: the metrics of its timed iteration.
    trial_metrics: dict[str, float] = field(init=False)
