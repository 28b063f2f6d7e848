"""Sizes and durations, written for people."""

from vla_rl.runtime.profiling import GIB

_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60}


def format_bytes(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:.1f} GiB"
    return f"{size / 2**20:.0f} MiB"


def format_duration(seconds: float) -> str:
    """Use the largest unit of which there are at least two."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"
