"""Measuring where a rank's time and memory go."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from vla_rl.runtime.ranks import Ranks

GIB = 2**30
Seconds = defaultdict[str, float]


@contextmanager
def timing(seconds: Seconds, name: str) -> Iterator[None]:
    """Add the block's wall time to `seconds[name]`. A profiler's trace shows it under the same name."""
    started = time.perf_counter()
    with torch.profiler.record_function(name):
        yield
    seconds[name] += time.perf_counter() - started


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    """Return the peak since `reset_peak`, of a GPU's tensors or of the whole process.

    Outside Linux, the process's present size stands in for its peak.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if peak_kib:
            return 1024 * int(peak_kib[1])
    return psutil.Process().memory_info().rss


class Profiler:
    """Records the time and the peak memory of each phase of an iteration."""

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device = device
        self._ranks = ranks
        self._seconds = Seconds(float)
        self._gib: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        reset_peak(self._device)
        with timing(self._seconds, name):
            yield
            self._gib[name] = peak_bytes(self._device) / GIB

    def record(self, seconds: Mapping[str, float], sizes: Mapping[str, int]) -> None:
        """Add times, and sizes in bytes, that were measured elsewhere."""
        self._seconds.update(seconds)
        for name, size in sizes.items():
            self._gib[name] = size / GIB

    def pop_metrics(self) -> dict[str, float]:
        """Return the ranks' mean times and largest sizes since the last call. Every rank must call it."""
        readings = self._ranks.all_gather((dict(self._seconds), self._gib))
        all_seconds, all_gib = zip(*readings, strict=True)
        self._seconds = Seconds(float)
        self._gib = {}

        metrics = {}
        for name in all_seconds[0]:
            metrics[f"{name}_seconds"] = sum(seconds.get(name, 0) for seconds in all_seconds) / len(readings)
        for name in all_gib[0]:
            metrics[f"{name}_gib"] = max(gib[name] for gib in all_gib)
        return metrics

    @contextmanager
    def trace(self, folder: Path, enabled: bool) -> Iterator[None]:
        """Write a profiler's trace of the block and, on a GPU, a snapshot of its allocations."""
        if not enabled:
            yield
            return
        folder.mkdir(exist_ok=True)
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=200_000)
        try:
            with torch.profiler.profile() as profile:
                yield
        finally:  # a snapshot is wanted most after running out of memory
            if on_gpu:
                torch.cuda.memory._dump_snapshot(str(folder / f"memory-{self._ranks.rank}.pickle"))
                torch.cuda.memory._record_memory_history(None)
        profile.export_chrome_trace(str(folder / f"trace-{self._ranks.rank}.json.gz"))
