"""How each project evaluates on LIBERO. A policy family adds what those projects do for its own models."""

from dataclasses import replace

from vla_rl.sim.protocol import EvalProtocol

PROTOCOLS = (
    EvalProtocol("openvla", seed_once_per_task=True),
    EvalProtocol("openpi", seed=7, seed_once_per_task=True),
    EvalProtocol("simplevla", max_steps=512),
    # RLinf's seeds depend on its worker layout. This is its first worker with seed 0, on a new environment.
    EvalProtocol("rlinf", max_steps=512, settle_steps=15),
    EvalProtocol("lerobot", seed=1000, seed_per_episode=True, render_size=360),
)
_OWN_STEP_LIMITS = {("rlinf", "libero_10"): 520, ("lerobot", "libero_spatial"): 280}  # by protocol and suite


def suite_protocols(suite_name: str) -> tuple[EvalProtocol, ...]:
    return tuple(
        replace(protocol, max_steps=_OWN_STEP_LIMITS.get((protocol.name, suite_name), protocol.max_steps))
        for protocol in PROTOCOLS
    )
