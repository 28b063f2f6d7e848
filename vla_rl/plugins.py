"""A user's own code, named `file.py:name` or `module:name`. Only a recipe or the command line may name any."""

import sys
import traceback
from collections.abc import Callable
from hashlib import sha256
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from vla_rl.errors import UserError, suggest


def load_plugin(name: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that holds the name, for messages."""
    home, _, attribute = name.rpartition(":")
    if not home:
        raise UserError(f"{key} is '{name}'. It should be file.py:name or module:name.")
    try:
        module = _import_file(Path(home).expanduser().resolve()) if home.endswith(".py") else import_module(home)
    except Exception as error:
        raise UserError(f"{key}: {home} cannot be imported.\n{describe_failure(error)}") from None
    if not callable(found := getattr(module, attribute, None)):
        own = [name for name, it in vars(module).items() if getattr(it, "__module__", None) == module.__name__]
        raise UserError(f"{key}: {home} has no function '{attribute}'. {suggest(attribute, own)}")
    return found


def describe_failure(error: Exception) -> str:
    """The frames in the user's code, and the exception."""
    package = str(Path(__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame for frame in frames if not frame.filename.startswith((package, "<")) and "importlib" not in frame.filename
    ]
    return "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)]).rstrip()


def _import_file(path: Path) -> ModuleType:
    name = f"vla_rl_plugin_{sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"  # an edited file is new
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)  # first, as dataclasses look their module up
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
