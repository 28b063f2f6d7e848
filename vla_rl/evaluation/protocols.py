"""Which episodes an evaluation runs. A suite offers the protocols, and a policy's family adapts the chosen one."""

from vla_rl.config import schema
from vla_rl.config.limits import check_episodes
from vla_rl.errors import UserError
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Family
from vla_rl.sim.protocol import Episode, EvalProtocol, Suite


def episodes_per_task(settings: schema.Eval, suite: Suite) -> int:
    return suite.fixed_episodes or settings.episodes


def check_settings(settings: schema.Eval, suite: Suite) -> None:
    names = [protocol.name for protocol in suite.protocols]
    if settings.protocol is not None and settings.protocol not in names:
        raise UserError(f"eval.protocol is '{settings.protocol}'. For {suite.name}, choose from: {', '.join(names)}.")
    if suite.init_states is not None and episodes_per_task(settings, suite) > suite.init_states:
        raise UserError(
            f"eval.episodes is {settings.episodes}, but {suite.name} "
            f"has {suite.init_states} evaluation states per task."
        )


def choose_protocol(settings: schema.Eval, suite: Suite, family: Family, policy: Policy) -> EvalProtocol:
    """Return the protocol that is named, or else the family's own if the suite offers it, or else the suite's first."""
    check_settings(settings, suite)
    offered = {protocol.name: protocol for protocol in suite.protocols}
    name = settings.protocol or family.default_protocol
    protocol = offered[name] if name in offered else suite.protocols[0]
    return family.adapt_protocol(protocol, suite.name, policy)


def evaluation_episodes(
    settings: schema.Eval, suite: Suite, tasks: list[int], protocol: EvalProtocol, max_steps: int | None = None
) -> list[Episode]:
    """Return each task's first `eval.episodes` evaluation states, each with `eval.seeds` seeds."""
    episodes = episodes_per_task(settings, suite)
    counts = {"eval.episodes": episodes, "eval.seeds": settings.seeds, "the tasks": len(tasks)}
    check_episodes(counts, max_steps or protocol.max_steps or max(suite.tasks[task].max_steps for task in tasks))
    settle_steps = suite.settle_steps if protocol.settle_steps is None else protocol.settle_steps
    return [
        Episode(
            task,
            protocol.seed + (repeat * episodes + index if protocol.seed_per_episode else repeat),
            max_steps or protocol.max_steps or suite.tasks[task].max_steps,
            init_state=index,
            reset_index=index if protocol.seed_once_per_task else 0,
            settle_steps=settle_steps,
            settle_opens_gripper=protocol.settle_opens_gripper,
        )
        for task in tasks
        for index in range(episodes)
        for repeat in range(settings.seeds)
    ]
