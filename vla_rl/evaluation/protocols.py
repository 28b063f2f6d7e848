"""How each project evaluates on LIBERO: which episodes, for how long, with what images and decoding."""

from dataclasses import dataclass, field
from typing import Any

from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.sim.protocol import Episode, Suite

_RLINF_FLOW_LIMITS = {"libero_spatial": 240, "libero_object": 240, "libero_goal": 320, "libero_10": 480}


@dataclass(frozen=True)
class Protocol:
    name: str
    seed: int = 0
    seed_once_per_task: bool = False  # so that episode i is the i-th reset after seeding; else each is the first
    max_steps: int | None = None  # None: the task's own
    settle_steps: int | None = None  # None: the suite's own
    temperature: float = 0.0
    policy: dict[str, Any] = field(default_factory=dict)  # `policy.*` keys, in force when the protocol is named


def check_settings(config: Config, suite: Suite) -> None:
    name, count = config.eval.protocol, config.eval.episodes
    if name is not None and name not in suite.protocols:
        raise UserError(f"eval.protocol is '{name}'. For {suite.name}, choose from: {', '.join(suite.protocols)}.")
    if suite.init_states is not None and count > suite.init_states:
        raise UserError(
            f"eval.episodes is {count}, but {suite.name} has {suite.init_states} evaluation states per task."
        )


def choose_protocol(config: Config, suite: Suite, family: str, token_head: bool) -> Protocol:
    check_settings(config, suite)
    flow, prismatic = family.startswith("pi0"), family.startswith("openvla")
    cropped, plain = ({"eval_transform": on} if prismatic else {} for on in (True, False))
    replanned = {"chunk": 5} if flow else {}
    protocols = (
        Protocol("standard"),
        Protocol("openvla", seed_once_per_task=True, policy=cropped),
        Protocol("openpi", seed=7, seed_once_per_task=True, policy=plain | replanned),
        Protocol("simplevla", max_steps=512, policy=cropped),
        # RLinf's seeds depend on its worker layout. This is its first worker with seed 0, on a new environment.
        Protocol(
            "rlinf",
            max_steps=_RLINF_FLOW_LIMITS.get(suite.name) if flow else 512,
            settle_steps=15,
            temperature=1.6 if prismatic and token_head else 0.0,
            policy=plain | replanned,
        ),
    )
    name = config.eval.protocol or ("openpi" if flow and "openpi" in suite.protocols else suite.protocols[0])
    return next(protocol for protocol in protocols if protocol.name == name)


def evaluation_episodes(config: Config, suite: Suite, tasks: list[int], protocol: Protocol) -> list[Episode]:
    """Each task's first `eval.episodes` evaluation states, each with `eval.seeds` seeds."""
    return [
        Episode(
            task,
            protocol.seed + repeat,
            config.env.max_steps or protocol.max_steps or suite.tasks[task].max_steps,
            init_state=index,
            reset_index=index if protocol.seed_once_per_task else 0,
            settle_steps=protocol.settle_steps or suite.settle_steps,
        )
        for task in tasks
        for index in range(config.eval.episodes)
        for repeat in range(config.eval.seeds)
    ]
