"""Importing a plug-in, and describing its failures."""

import sys
import traceback
from collections.abc import Callable, Iterable
from hashlib import sha256
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from vla_rl.errors import UserError, suggest
from vla_rl.files import expand_home
from vla_rl.plugins.side_effects import watching_side_effects
from vla_rl.plugins.user_modules import is_user_file, module_files, with_imports

_folders_added_by_imports: set[str] = set()  # entries of `sys.path` that only some processes have
_imported_sources: dict[Path, bytes] = {}  # the user's modules, as they were when imported


def load_plugin(name: str, key: str) -> Callable[..., Any]:
    """Return the function or class of this name. `key` is the setting that holds the name, for messages."""
    location, _, attribute = name.rpartition(":")
    if not location:
        raise UserError(f"{key} is '{name}'. It should be file.py:name or module:name.")
    try:
        module = import_user_module(location)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: {location} cannot be imported.\n{describe_failure(error)}") from None
    plugin: Any = getattr(module, attribute, None)
    if not callable(plugin):
        raise UserError(f"{key}: {location} has no function '{attribute}'. {suggest(attribute, _defined_in(module))}")
    return plugin


def source_files(name: str) -> tuple[Path, ...]:
    """Return a plug-in's Python file, then the user's own modules that it imports, directly or not.

    Nothing is run. Installed packages are left out, and a built-in name or a missing file has none.
    """
    location, _, _ = name.rpartition(":")
    search_path = [folder for folder in sys.path if folder not in _folders_added_by_imports]
    if not location.endswith(".py"):
        files = module_files(location, search_path) or module_files(location, sys.path)
        return with_imports(files[::-1], search_path)
    path = expand_home(location).resolve()
    return with_imports([path], search_path) if path.is_file() else ()


def import_user_module(location: str) -> ModuleType:
    """Import a module by its name, or a `.py` file by its path. Either is imported anew once it has been edited."""
    earlier_path = set(sys.path)
    try:
        with watching_side_effects(location):
            if location.endswith(".py"):
                return _import_file(expand_home(location).resolve())
            _forget_if_edited(source_files(f"{location}:"))
            return import_module(location)
    finally:
        _folders_added_by_imports.update(set(sys.path) - earlier_path)


def _forget_if_edited(files: Iterable[Path]) -> None:
    """Make the next import read a user's modules anew if any of them has changed in this process."""
    sources = {file: file.read_bytes() for file in files}
    if any(_imported_sources.get(file, source) != source for file, source in sources.items()):
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if file and Path(file).resolve() in sources:
                del sys.modules[name]
        invalidate_caches()
    _imported_sources.update(sources)


def _import_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    _, *imported_files = with_imports([path], search_path=[])
    digest = sha256(b"".join([bytes(path), source, *(file.read_bytes() for file in imported_files)]))
    name = f"vla_rl_plugin_{digest.hexdigest()[:12]}"
    if name not in sys.modules:
        _forget_if_edited(imported_files)
        _make_importable(path.parent, {file for file in imported_files if file.is_relative_to(path.parent)})
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module  # before it runs, since dataclasses look their module up
        try:
            exec(compile(source, path, "exec"), vars(module))  # no bytecode is cached beside the user's file
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path, neighbours: set[Path]) -> None:
    """Let a file import the modules beside it, and not another plug-in's of the same names."""
    top_names = {file.relative_to(folder).parts[0].removesuffix(".py") for file in neighbours}
    other_files = {file for name in top_names for file in module_files(name, sys.path)} - neighbours
    if other_files:
        sys.path.insert(0, str(folder))
    elif str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that it hides no installed package
    invalidate_caches()

    if other_files:
        for name in [name for name in sys.modules if name.partition(".")[0] in top_names]:
            file = getattr(sys.modules[name], "__file__", None)
            if file and is_user_file(Path(file).resolve()):
                del sys.modules[name]


def describe_failure(error: BaseException) -> str:
    """Format an exception with only those frames of its traceback that are in the user's code."""
    package = str(Path(__file__).parents[1])
    user_frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, "<")) and not _is_plumbing(frame.filename)
    ]
    return "".join([*traceback.format_list(user_frames), *traceback.format_exception_only(error)]).rstrip()


def _is_plumbing(filename: str) -> bool:
    return "importlib" in filename or filename.endswith("contextlib.py")


def _defined_in(module: ModuleType) -> list[str]:
    return [name for name, member in vars(module).items() if getattr(member, "__module__", None) == module.__name__]
