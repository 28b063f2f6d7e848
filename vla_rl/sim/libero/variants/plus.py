"""LIBERO-Plus: 10,030 variants of the 40 tasks of the four main suites, each with one evaluation state."""

import hashlib
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vla_rl.errors import UserError
from vla_rl.sim.libero.bddl import Problem, read_problem
from vla_rl.sim.libero.options import PlusOptions
from vla_rl.sim.libero.suite import benchmark_instruction, stock_tasks
from vla_rl.sim.libero.variants.copies import PLUS
from vla_rl.sim.libero.variants.plus_assets import Catalogue, MissingAsset, Room, registered_distractors, restyled
from vla_rl.sim.libero.variants.plus_list import (
    CLASSIFICATION_FILE,
    KINDS,
    Changes,
    Listed,
    ParsedName,
    parse_name,
    read_list,
)
from vla_rl.sim.libero.variants.python_source import check_object_types
from vla_rl.sim.libero.variants.suite import VARIANT_PROTOCOLS, Entry, VariantSuite
from vla_rl.sim.protocol import Task, Variant

if TYPE_CHECKING:
    from vla_rl.sim.libero.variation import Variation

NAME = "libero_plus"
_RENDER_SIZE = 256  # the sizes of the blurs are in pixels of this frame
_PREAMBLE = "here are 20 variations"  # one language variant has a language model's preamble for its instruction


class _Extras(NamedTuple):
    """What a variant needs besides its BDDL file."""

    changes: Changes
    room: Room | None = None
    distractors: dict[str, Path] | None = None


@dataclass(frozen=True, kw_only=True)
class PlusSuite(VariantSuite):
    extras: tuple[_Extras, ...]  # for each task
    fixed_episodes = 1

    def variation(self, task: int) -> "Variation":
        from vla_rl.sim.libero.variants.plus_variation import PlusVariation

        return PlusVariation(self.extras[task].changes)

    def build(self, task: int) -> Any:
        self.import_simulator()
        _, room, distractors = self.extras[task]
        problem = read_problem(self.bddl_files[task])
        if room:
            problem = problem.renamed(room.stock_problem)
        with restyled(room) if room else nullcontext(), registered_distractors(distractors or {}):
            return self.build_problem(task, problem)


def load_plus(options: PlusOptions, assets: Path) -> PlusSuite:
    root = PLUS.find_root(options.plus_dir)
    listed_by_suite = read_list(root)
    if options.levels and not (root / CLASSIFICATION_FILE).exists():
        raise UserError(f"env.levels needs {root / CLASSIFICATION_FILE}, which this copy lacks. {PLUS.advice}")

    reader = _Reader(root, assets, corrects_prompts=options.prompts == "corrected")
    with warnings.catch_warnings(action="ignore"):  # the published files' slips are part of the benchmark
        variants = [reader.read(suite, listed) for suite, names in listed_by_suite.items() for listed in names]
    return PlusSuite.of(
        NAME,
        [entry for entry, _ in variants],
        KINDS,
        options,
        assets=assets,
        init_states=1,
        protocols=tuple(replace(protocol, render_size=_RENDER_SIZE) for protocol in VARIANT_PROTOCOLS),
        extras=tuple(extras for _, extras in variants),
    )


class _Reader:
    def __init__(self, root: Path, assets: Path, corrects_prompts: bool) -> None:
        self._root = root
        self._catalogue = Catalogue(root, assets)
        self._corrects_prompts = corrects_prompts
        self._read_problem = cache(read_problem)

    def read(self, suite: str, listed: Listed) -> tuple[Entry, _Extras]:
        parsed = parse_name(listed.name, [task.name for task in stock_tasks(suite)])
        if parsed is None:
            raise UserError(
                f"{self._root} is not a copy of LIBERO-Plus: its list has '{listed.name:.200}', which is no variant's "
                f"name. {PLUS.advice}"
            )
        stock = stock_tasks(suite)[parsed.task]
        variant = Variant(suite, parsed.task, parsed.kind, listed.difficulty_level)
        # The benchmark's own code makes a prompt of the variant's whole name.
        instruction = stock.instruction if self._corrects_prompts else benchmark_instruction(listed.name)
        task = Task(listed.name, instruction, stock.max_steps, variant)

        bddl_file = self._root / "bddl_files" / suite / f"{parsed.bddl_name}.bddl"
        states = f"libero_newobj/{suite}/{listed.name}" if parsed.kind == "layout" else f"{suite}/{stock.name}"
        entry = Entry(task, bddl_file, self._root / "init_files" / f"{states}.pruned_init", scene=listed.name)
        try:
            problem = self._read_problem(bddl_file)
            if parsed.kind == "language":
                entry = entry._replace(task=replace(task, instruction=self._reworded(problem, stock)))
            extras = self._find_extras(parsed, problem)
            check_object_types(problem, bddl_file, extras.distractors or {})
        except MissingAsset as error:
            return entry._replace(missing=str(error)), _Extras(parsed.changes)
        except UserError as error:
            return entry._replace(damage=str(error)), _Extras(parsed.changes)
        return entry._replace(scene=hashlib.sha256(problem.text.encode()).hexdigest()), extras

    def _reworded(self, problem: Problem, stock: Task) -> str:
        instruction = problem.instruction.lower()
        return stock.instruction if self._corrects_prompts and instruction.startswith(_PREAMBLE) else instruction

    def _find_extras(self, parsed: ParsedName, problem: Problem) -> _Extras:
        if parsed.kind in ("light", "background"):
            return _Extras(parsed.changes, room=self._catalogue.room(problem.name))
        if parsed.kind == "layout":
            return _Extras(parsed.changes, distractors=self._catalogue.distractors(problem.object_types))
        return _Extras(parsed.changes)
