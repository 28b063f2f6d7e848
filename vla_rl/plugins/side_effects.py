"""What a user's code does to the whole process as it is imported, or makes its environment."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OTHER_MODULES = r"(?!vla_rl\.)"


@contextmanager
def watching_side_effects(name: str) -> Iterator[None]:
    """Keep our warnings on if the code called `name` turns all off, and warn if it changes the working directory."""
    filters = list(warnings.filters)
    folder = Path.cwd()
    yield
    for added in [entry for entry in warnings.filters if entry not in filters]:
        action, message, category, module, _ = added
        if action == "ignore" and message is None and module is None and isinstance(category, type):
            warnings.filters.remove(added)  # type: ignore[attr-defined]
            warnings.filterwarnings("ignore", category=category, module=_OTHER_MODULES)
    if Path.cwd() != folder:
        warnings.warn(
            f"{name} changed the working directory to {Path.cwd()}. Relative paths, such as run.dir and policy.path, "
            "may now be taken from there. Give absolute ones, or remove its os.chdir.",
            stacklevel=1,
        )
