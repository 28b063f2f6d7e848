"""How each project evaluates on LIBERO. A policy family adds what those projects do for its own models."""

from dataclasses import replace

from vla_rl.sim.protocol import EvalProtocol

PROTOCOLS = (
    EvalProtocol("openvla", seed_once_per_task=True),
    EvalProtocol("openpi", seed=7, seed_once_per_task=True),
    EvalProtocol("simplevla", max_steps=512),
    # RLinf's seeds depend on its worker layout. This is its first worker with seed 0, on a new environment.
    EvalProtocol("rlinf", max_steps=512, settle_steps=15),
)
_RLINF_LONG_STEPS = 520


def suite_protocols(suite_name: str) -> tuple[EvalProtocol, ...]:
    if suite_name != "libero_10":
        return PROTOCOLS
    return tuple(
        replace(protocol, max_steps=_RLINF_LONG_STEPS) if protocol.name == "rlinf" else protocol
        for protocol in PROTOCOLS
    )
