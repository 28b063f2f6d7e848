"""What the suites of both benchmarks have in common."""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from vla_rl.errors import UserError
from vla_rl.sim.libero.base_suite import shared_fields
from vla_rl.sim.libero.options import VariantOptions
from vla_rl.sim.libero.protocols import PROTOCOLS
from vla_rl.sim.libero.suite import LiberoSuite
from vla_rl.sim.libero.variants.selection import filter_variants, sample_variants
from vla_rl.sim.protocol import Benchmark, Task

# The others have step limits of their own, and both benchmarks keep the stock ones.
VARIANT_PROTOCOLS = tuple(protocol for protocol in PROTOCOLS if protocol.name in ("openvla", "openpi"))


class Entry(NamedTuple):
    """One variant, as it was found in the user's copy."""

    task: Task
    bddl_file: Path
    state_file: Path  # which may be missing: that is an error once the variant is chosen
    scene: str  # equal for variants that can run on one compiled scene
    missing: str = ""  # says which assets it lacks
    damage: str = ""  # says why its BDDL file could not be read


@dataclass(frozen=True, kw_only=True)
class VariantSuite(LiberoSuite):
    """It lists all variants, so that their numbers do not depend on which are chosen."""

    benchmark: Benchmark
    entries: tuple[Entry, ...]
    chosen: tuple[int, ...]  # by the `env.*` keys; some may lack assets
    sampled: tuple[int, ...]  # those of them that run by default

    @classmethod
    def of(
        cls, name: str, entries: list[Entry], kinds: tuple[str, ...], options: VariantOptions, **fields: Any
    ) -> Self:
        variants = [entry.task.variant for entry in entries if entry.task.variant]
        chosen = filter_variants(name, variants, kinds, options)
        runnable = [number for number in chosen if not entries[number].missing]
        unavailable = Counter(variants[number].kind for number in chosen if entries[number].missing)
        for kind in options.kinds or ():
            if kind in unavailable and all(variants[number].kind != kind for number in runnable):
                example = next(entries[number] for number in chosen if variants[number].kind == kind)
                raise UserError(f"No {kind} variant of {name} can run. {_describe_missing(example)}")

        benchmark = Benchmark(kinds, options.prompts, dict(unavailable))
        sampled = runnable
        if options.sample and runnable:
            sampled = sample_variants(variants, runnable, options.sample, options.sample_seed)
            benchmark = replace(
                benchmark, sample_size=len(sampled), sampled_from=len(runnable), sample_seed=options.sample_seed
            )
            chosen = sorted({*chosen} - {*runnable} | {*sampled})
        return cls(
            name=name,
            tasks=tuple(entry.task for entry in entries),
            bddl_files=tuple(entry.bddl_file for entry in entries),
            state_files=tuple(entry.state_file for entry in entries),
            benchmark=benchmark,
            entries=tuple(entries),
            chosen=tuple(chosen),
            sampled=tuple(sampled),
            **shared_fields(options),
            **fields,
        )

    @property
    def user_files(self) -> tuple[Path, ...]:
        return tuple(file for file in super().user_files if file.is_file())

    def files_of(self, task: int) -> tuple[Path, ...]:
        entry = self.entries[task]
        return entry.bddl_file, entry.state_file, *self.perturber.files

    def scene_key(self, task: int) -> Hashable:
        entry = self.entries[task]
        return entry.scene, entry.state_file

    def default_tasks(self) -> list[int]:
        """Return the variants that can run. Those of one scene follow each other, so that it is built once."""
        left_out = [self.entries[number] for number in self.chosen if self.entries[number].missing]
        if not self.sampled:
            raise UserError(f"None of the chosen variants of {self.name} can run. {_describe_missing(left_out[0])}")
        if left_out:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in self.benchmark.unavailable.items())
            warnings.warn(
                f"{len(left_out):,} variants of {self.name} are left out ({counts}). {_describe_missing(left_out[0])}",
                stacklevel=1,
            )
        by_scene: dict[Hashable, list[int]] = {}
        for number in self.sampled:
            by_scene.setdefault(self.scene_key(number), []).append(number)
        return [number for numbers in by_scene.values() for number in numbers]

    def check_tasks(self, tasks: Sequence[int]) -> None:
        super().check_tasks(tasks)
        chosen = set(self.chosen)
        for task in tasks:
            entry = self.entries[task]
            if task not in chosen:
                raise UserError(
                    f"{self.name}'s task {task}, {entry.task.name}, is not among those that env.base_suites, "
                    "env.base_tasks, env.kinds, env.levels and env.sample choose. For all of those, set env.tasks=all."
                )
            if entry.missing:
                raise UserError(_describe_missing(entry))
            if entry.damage:
                raise UserError(entry.damage)
        for task in {self.entries[task].state_file: task for task in tasks}.values():
            self._check_states(task)

    def _check_states(self, task: int) -> None:
        state_file = self.entries[task].state_file
        if not state_file.exists():
            raise UserError(f"{state_file} is missing. It holds the evaluation states of {self.tasks[task].name}.")
        states = self.evaluation_states(task)
        assert states is not None and self.init_states
        if len(states) < self.init_states:
            raise UserError(f"{state_file} holds {len(states)} states, and should hold {self.init_states}.")


def _describe_missing(entry: Entry) -> str:
    return f"{entry.task.name} needs {entry.missing}"
