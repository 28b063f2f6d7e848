"""LIBERO-PRO: four changes to each of the 40 tasks of the four main suites."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.sim.libero.bddl import read_problem
from vla_rl.sim.libero.init_states import find_state_file
from vla_rl.sim.libero.options import BASE_SUITES, ProOptions
from vla_rl.sim.libero.suite import NO_ASSETS, stock_tasks
from vla_rl.sim.libero.variants.copies import PRO
from vla_rl.sim.libero.variants.pro_objects import OBJECTS, registered_objects
from vla_rl.sim.libero.variants.python_source import check_object_types
from vla_rl.sim.libero.variants.suite import VARIANT_PROTOCOLS, Entry, VariantSuite
from vla_rl.sim.protocol import Task, Variant

NAME = "libero_pro"
_FOLDER_SUFFIXES = {"object": "object", "position": "swap", "semantic": "lan", "task": "task"}  # by kind
_REWORDED_KINDS = ("semantic", "task")
_INIT_STATES = 50


@dataclass(frozen=True, kw_only=True)
class ProSuite(VariantSuite):
    object_roots: dict[str, Path]  # the asset folder of each new object that was found

    def build(self, task: int) -> Any:
        self.import_simulator()
        with registered_objects(self.object_roots):
            return super().build(task)


def load_pro(options: ProOptions, assets: Path) -> ProSuite:
    root = PRO.find_root(options.pro_dir)
    folders = [f"{suite}_{suffix}" for suite in BASE_SUITES for suffix in _FOLDER_SUFFIXES.values()]
    if not any((root / "bddl_files" / folder).is_dir() for folder in folders):
        raise PRO.wrong_folder(root, f"bddl_files/{folders[0]}")

    object_roots = _find_objects(root, assets)
    entries = [
        _read_entry(root, task, Variant(suite, number, kind), options, object_roots)
        for suite in BASE_SUITES
        for kind in _FOLDER_SUFFIXES
        for number, task in enumerate(stock_tasks(suite))
    ]
    return ProSuite.of(
        NAME,
        entries,
        tuple(_FOLDER_SUFFIXES),
        options,
        assets=assets,
        init_states=_INIT_STATES,
        protocols=VARIANT_PROTOCOLS,
        object_roots=object_roots,
    )


def _find_objects(root: Path, assets: Path) -> dict[str, Path]:
    """While planning there are no assets to look at, and every object counts as found."""
    object_roots: dict[str, Path] = {}
    for name, new_object in OBJECTS.items():
        for folder in (root / "assets", assets):
            if folder == NO_ASSETS or (folder / new_object.xml(name)).is_file():
                object_roots.setdefault(name, folder)
    return object_roots


def _read_entry(root: Path, stock: Task, variant: Variant, options: ProOptions, object_roots: dict[str, Path]) -> Entry:
    folder = f"{variant.suite}_{_FOLDER_SUFFIXES[variant.kind]}"
    name = f"{folder}/{stock.name}"
    bddl_file = root / "bddl_files" / f"{name}.bddl"
    state_file = find_state_file(bddl_file) or root / "init_files" / f"{name}.pruned_init"
    entry = Entry(Task(name, stock.instruction, stock.max_steps, variant), bddl_file, state_file, scene=name)
    try:
        with warnings.catch_warnings(action="ignore"):  # the published files' slips are part of the benchmark
            problem = read_problem(bddl_file)
        check_object_types(problem, bddl_file, OBJECTS)
    except UserError as error:
        return entry._replace(damage=str(error))

    # The benchmark's own code takes every prompt from the file's name, so these two kinds' wordings never arrive.
    if options.prompts == "corrected" and variant.kind in _REWORDED_KINDS:
        entry = entry._replace(task=Task(name, problem.instruction.lower(), stock.max_steps, variant))
    for type_name in (*problem.object_types, *problem.fixture_types):
        if type_name in OBJECTS and type_name not in object_roots:
            path = root / "assets" / OBJECTS[type_name].xml(type_name)
            return entry._replace(missing=f"{path}. The repository Zxy-MLlab/LIBERO-PRO has it.")
    return entry
