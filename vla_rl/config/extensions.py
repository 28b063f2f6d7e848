"""Finding the policy families, simulators and algorithms that exist.

A built-in one is a folder of its package, and is listed nowhere else. Another package adds one by an entry point.
"""

import inspect
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module, resources
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from vla_rl.errors import UserError
from vla_rl.plugins import describe_failure


@dataclass(frozen=True)
class ExtensionPoint:
    package: str  # whose folders are the built-in extensions
    group: str  # of the entry points, each of which names a class

    def built_in(self, module: str, base: type) -> list[Any]:
        """Return the concrete subclasses of `base` that the folders' modules of this name define."""
        return _built_in_classes(self.package, module, base)

    def installed_names(self) -> list[str]:
        return list(self._entry_points())

    def load_installed(self, name: str, base: type = object) -> Any:
        """Return the class that an entry point names."""
        entry_point = self._entry_points()[name]
        title = f"The entry point '{name}' in {self.group} ({entry_point.value})"
        try:
            loaded = entry_point.load()
        except (Exception, SystemExit) as error:
            raise UserError(f"{title} cannot be imported.\n{describe_failure(error)}") from None
        if not (inspect.isclass(loaded) and issubclass(loaded, base) and hasattr(loaded, "options")):
            raise UserError(f"{title} should name a subclass of its group's base class. See docs/architecture.md.")
        if inspect.isabstract(loaded):
            missing = sorted(vars(loaded)["__abstractmethods__"])
            raise UserError(f"{title} lacks the methods {', '.join(missing)}.")
        return loaded

    def installed(self, base: type = object) -> dict[str, Any]:
        """Return every entry point's class. A broken one is left out with a warning, so that it stops no other."""
        classes = {}
        for name in self.installed_names():
            try:
                classes[name] = self.load_installed(name, base)
            except UserError as error:
                warnings.warn(str(error), stacklevel=1)
        return classes

    def _entry_points(self) -> dict[str, EntryPoint]:
        return _entry_points(self.group, tuple(sys.path))


FAMILIES = ExtensionPoint("vla_rl.policies", "vla_rl.families")
SIMULATORS = ExtensionPoint("vla_rl.sim", "vla_rl.simulators")
ALGORITHMS = ExtensionPoint("vla_rl.learner", "vla_rl.algorithms")


@cache
def _built_in_classes(package: str, module_name: str, base: type) -> list[Any]:
    entries = resources.files(package).iterdir()
    folders = sorted(entry.name for entry in entries if entry.joinpath(f"{module_name}.py").is_file())
    classes = []
    for folder in folders:
        module = import_module(f"{package}.{folder}.{module_name}")
        for member in vars(module).values():
            defined_here = inspect.isclass(member) and member.__module__ == module.__name__
            if defined_here and issubclass(member, base) and not inspect.isabstract(member):
                classes.append(member)
    return classes


@cache
def _entry_points(group: str, search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Reading every package's metadata is slow, so it is done once for each `search_path`."""
    return {entry_point.name: entry_point for entry_point in entry_points(group=group)}
