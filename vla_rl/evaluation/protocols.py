"""Which episodes an evaluation runs. `docs/evaluation.md` compares the protocols."""

from dataclasses import dataclass

from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.sim.protocol import Episode, Suite


@dataclass(frozen=True)
class Protocol:
    seed: int
    seed_once_per_task: bool  # so that episode i is the i-th reset after seeding; else every episode is the first
    max_steps: int | None = None  # replaces the tasks' own limits


PROTOCOLS = {
    "tabletop": Protocol(seed=0, seed_once_per_task=False),
    "openvla": Protocol(seed=0, seed_once_per_task=True),
    "openpi": Protocol(seed=7, seed_once_per_task=True),
    "simplevla": Protocol(seed=0, seed_once_per_task=False, max_steps=512),
}


def evaluation_episodes(config: Config, suite: Suite, tasks: list[int]) -> tuple[str, list[Episode]]:
    """The protocol's name, and each task's first `eval.episodes` evaluation states."""
    name, count = config.eval.protocol or suite.protocols[0], config.eval.episodes
    if name not in suite.protocols:
        raise UserError(f"eval.protocol is '{name}'. For {suite.name}, choose from: {', '.join(suite.protocols)}.")
    if suite.init_states is not None and count > suite.init_states:
        raise UserError(
            f"eval.episodes is {count}, but {suite.name} has {suite.init_states} evaluation states per task."
        )
    protocol = PROTOCOLS[name]
    return name, [
        Episode(
            task,
            protocol.seed,
            config.env.max_steps or protocol.max_steps or suite.tasks[task].max_steps,
            init_state=index,
            reset_index=index if protocol.seed_once_per_task else 0,
            settle_steps=suite.settle_steps,
        )
        for task in tasks
        for index in range(count)
    ]
