"""Finding the files of a user's own Python modules, without running any of them."""

# ruff: noqa: PTH112, PTH113  (Path.is_file raises inside a folder that may not be read, which an import passes over)

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import all_suffixes
from os.path import isdir, isfile
from pathlib import Path

_PATH_CHANGERS = ("sys.path", "os.sys.path", "site.addsitedir")
_MAX_FOLDER_PARTS = 3  # as in `os.path.join(here, "..", "common", "src")`


def module_files(name: str, search_path: Sequence[str]) -> list[Path]:
    """Return the user's files that `import name` runs: those of its packages, then its own."""
    top_name, *inner_names = name.split(".")
    if top_name in sys.stdlib_module_names or not top_name:
        return []
    files = _files_along([top_name, *inner_names], [Path(folder) for folder in search_path])
    if files is None:
        files = _files_along([top_name, *inner_names], _editable_folders(top_name))
    return [file for file in files or () if is_user_file(file)]


def with_imports(files: Sequence[Path], search_path: Sequence[str]) -> tuple[Path, ...]:
    """Return these files, then the user's files that they import, directly or not, in the order of their paths."""
    found = set(files)
    added_folders: set[Path] = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        new_folders = _folders_added_to_path(file) - added_folders
        if new_folders:  # they hold for the files that have been read, too
            added_folders |= new_folders
            waiting = list(found - {file})
        imported = set(_imported_files(file, search_path, added_folders)) - found
        found |= imported
        waiting += imported
    return (*files, *sorted(found - set(files)))


def is_user_file(file: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return not is_installed and not any(file.is_relative_to(folder) for folder in _library_folders())


@cache
def _library_folders() -> tuple[Path, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1])]
    return tuple(Path(folder).resolve() for folder in folders)


def _imported_files(file: Path, search_path: Sequence[str], added_folders: set[Path]) -> Iterator[Path]:
    for level, name in _import_statements(file):
        if level:
            package = file.parents[min(level, len(file.parents)) - 1]
            yield from _files_along(name.split("."), [package]) or ()
            continue
        top_name = name.partition(".")[0]
        if top_name in sys.stdlib_module_names:
            continue
        yield from module_files(name, search_path)
        # A script often extends `sys.path` by its own folder, or by one above it.
        is_on_path = _files_along([top_name], [Path(folder) for folder in search_path]) is not None
        nearby_folders = [file.parent] if is_on_path else list(file.parents)
        yield from filter(is_user_file, _files_along(name.split("."), nearby_folders) or ())
        for folder in added_folders:
            yield from filter(is_user_file, _files_along(name.split("."), [folder]) or ())


def _folders_added_to_path(file: Path) -> set[Path]:
    """Return the folders that a file which uses `sys.path` names in its texts, whole or in parts.

    A name may start from the working folder, from the file's own, or from one above that.
    """
    nodes = _syntax_nodes(file)
    if not any(isinstance(node, ast.Attribute) and ast.unparse(node) in _PATH_CHANGERS for node in nodes):
        return set()
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = texts | {text.lstrip("/") for text in texts}
    folders = {Path.cwd(), *file.parents[:_MAX_FOLDER_PARTS]}
    for _ in range(_MAX_FOLDER_PARTS):
        folders |= {(folder / name).resolve() for folder in folders for name in names if isdir(folder / name)}
    return folders


def _syntax_nodes(file: Path) -> list[ast.AST]:
    if file.suffix != ".py":
        return []
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):  # importing it reports this, if it is ever imported
        return []


def _import_statements(file: Path) -> Iterator[tuple[int, str]]:
    """Yield the leading dots and the name of each module that a file may import, inside functions too."""
    for node in _syntax_nodes(file):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            yield from ((node.level, package + alias.name) for alias in node.names)


def _files_along(names: Sequence[str], folders: Sequence[Path]) -> list[Path] | None:
    """Return the files of a dotted name's parts, as far as they are modules. None means that the first is not one."""
    name, *inner_names = names
    namespace_folders = []
    for folder in folders:
        package_file = folder / name / "__init__.py"
        if isfile(package_file):
            inner_files = _files_along(inner_names, [folder / name]) if inner_names else None
            return [package_file.resolve(), *(inner_files or ())]
        for suffix in all_suffixes():
            if isfile(folder / f"{name}{suffix}"):
                return [(folder / f"{name}{suffix}").resolve()]
        if isdir(folder / name):
            namespace_folders.append(folder / name)
    return _files_along(inner_names, namespace_folders) if inner_names and namespace_folders else None


def _editable_folders(top_name: str) -> list[Path]:
    """Return the folder that holds a module which `pip install -e` made importable through a finder of its own."""
    for finder in sys.meta_path:
        is_editable = "editable" in repr(finder).lower()
        spec = finder.find_spec(top_name, None) if is_editable else None
        if spec and spec.origin:
            origin = Path(spec.origin)
            return [origin.parents[1] if spec.submodule_search_locations else origin.parent]
    return []
