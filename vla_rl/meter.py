"""Where a rank's time and memory go."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from vla_rl.ranks import Ranks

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
    """Since `reset_peak`: of a GPU's tensors, or of the whole process. Outside Linux, that is its present size."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return psutil.Process().memory_info().rss


class Meter:
    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self._seconds, self._gib = Seconds(float), dict[str, float]()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        reset_peak(self._device)
        with timing(self._seconds, phase):
            yield
            self._gib[phase] = peak_bytes(self._device) / GIB

    def note(self, seconds: Mapping[str, float], sizes: Mapping[str, int]) -> None:
        """What others have measured."""
        self._seconds.update(seconds)
        self._gib |= {name: size / GIB for name, size in sizes.items()}

    def read(self) -> dict[str, float]:
        """Since the last reading: the ranks' mean times and largest sizes. Every rank must call it."""
        seconds, gib = zip(*self._ranks.gather((dict(self._seconds), self._gib)), strict=True)
        self._seconds, self._gib = Seconds(float), {}
        means = {f"{name}_seconds": sum(one.get(name, 0) for one in seconds) / len(seconds) for name in seconds[0]}
        return means | {f"{name}_gib": max(one[name] for one in gib) for name in gib[0]}

    @contextmanager
    def trace(self, folder: Path, wanted: bool) -> Iterator[None]:
        """Write a profiler's trace of the block and, on a GPU, a snapshot of its allocations."""
        if not wanted:
            yield
            return
        folder.mkdir(exist_ok=True)
        if cuda := self._device.type == "cuda":
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=200_000)
        try:
            with torch.profiler.profile() as profile:
                yield
        finally:  # a snapshot is wanted most after running out of memory
            if cuda:
                torch.cuda.memory._dump_snapshot(str(folder / f"memory-{self._ranks.rank}.pickle"))
                torch.cuda.memory._record_memory_history(None)
        profile.export_chrome_trace(str(folder / f"trace-{self._ranks.rank}.json.gz"))
