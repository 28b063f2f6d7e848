"""Finding the family of a checkpoint, and asking all families about its files."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vla_rl.config import schema
from vla_rl.config.extensions import FAMILIES
from vla_rl.config.options import Options
from vla_rl.config.parsing import validate
from vla_rl.errors import UserError, suggest
from vla_rl.model_files.shards import open_shards
from vla_rl.model_files.tensor_files import TensorFile
from vla_rl.model_files.weights import Weights
from vla_rl.plugins import load_plugin
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Family, FromScratchFamily, PretrainedFamily
from vla_rl.policies.source import Source, refuse_options


def families() -> dict[str, Family]:
    """Return the built-in and installed families by name. An installed one cannot take over a built-in name."""
    built_in = {family_class.name: family_class for family_class in FAMILIES.built_in("family", Family)}
    classes = dict(sorted(built_in.items()))
    for name, family_class in FAMILIES.installed(Family).items():
        classes.setdefault(name, family_class)
    return {name: family_class() for name, family_class in classes.items()}


def find_family(source: Source) -> Family:
    """Return the family that `policy.family` names, or else the only one that the files fit."""
    named = source.options.family
    if named is not None and source.options.names_user_code():
        return _user_family(named)
    known = families()
    if named is not None and named not in known:
        raise UserError(f"There is no policy family '{named}'. {suggest(named, known)}")
    if named is not None and known[named].matches(source):
        return known[named]

    matching = [name for name, family in known.items() if family.matches(source)]
    if not matching:
        raise UserError(_explain_no_match(source, known))
    if named is not None:
        raise UserError(f"{source.folder} holds {' or '.join(matching)}, but policy.family is {named}.")
    if len(matching) > 1:
        raise UserError(
            f"The files in {source.folder} fit both {' and '.join(matching)}. Set policy.family to the right one."
        )
    return known[matching[0]]


def family_options(family: Family, source: Source) -> Options:
    """Validate the `policy.*` keys by the family's own model, and refuse those that it does not take."""
    if not isinstance(family, _LoaderFunction):  # which calls `source.accept_options` itself, if it cares
        source.accept_options(family.name, *family.options.model_fields)
    return source.parse_options(family.options)


def from_scratch_family(options: schema.Policy) -> FromScratchFamily | None:
    """Return the family for a run without `policy.path`, or None if the one that is named needs a checkpoint."""
    for name, family in families().items():
        if not isinstance(family, FromScratchFamily):
            continue
        is_chosen = family.is_default if options.family is None else options.family == name
        if is_chosen:
            refuse_options(options, f"a new {name} policy", *family.options.model_fields)
            return family
    return None


def published_model(options: schema.Policy, depths: tuple[int, int] | None = None) -> Policy:
    """Build the network of `policy.family` at its published size, or with other depths, for measuring."""
    published = published_families()
    name = str(options.family)
    if name not in published:
        raise UserError(f"Without policy.path, policy.family is '{name}'. {suggest(name, published)}")
    options.check_installed()
    family = published[name]
    policy = family.published_model(options.parse_options(family.options, "policy.*"), options.dtype, depths)
    policy.quantization = options.quantization
    return policy.requires_grad_(False).eval()


def published_families() -> dict[str, PretrainedFamily]:
    return {name: family for name, family in families().items() if isinstance(family, PretrainedFamily)}


def open_weights(folder: Path) -> Weights:
    """Open all of a model's weights. Its family is not known yet, since the tensors' names help to tell it."""
    return Weights([*open_shards(folder), *extra_weight_files(folder)])


def extra_weight_files(folder: Path) -> list[TensorFile]:
    return [file for family in families().values() for file in family.extra_weight_files(folder)]


def companion_patterns(folder: Path) -> list[str]:
    return sorted({pattern for family in families().values() for pattern in family.companion_patterns(folder)})


def mark_merged(folder: Path) -> None:
    for family in families().values():
        family.mark_merged(folder)


def other_spellings(names: Collection[str]) -> dict[str, list[str]]:
    """Return, for each of an adapter's tensor `names`, the other names under which its base may store that tensor."""
    known = families().values()
    spellings = {}
    for name in names:
        bare_name = name.removeprefix("model.")  # trainers such as LeRobot hold the network under this name
        bare_names = [bare_name, *(spelling for family in known for spelling in family.other_spellings(bare_name))]
        spellings[name] = [*bare_names, *(f"model.{spelling}" for spelling in bare_names)]
    return spellings


def unused_adapter_prefixes(folder: Path, names: Collection[str]) -> list[str]:
    return [prefix for family in families().values() for prefix in family.unused_adapter_prefixes(folder, names)]


def recorded_options(folder: Path) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for family in families().values():
        options |= family.recorded_options(folder)
    return options


def _explain_no_match(source: Source, known: dict[str, Family]) -> str:
    for family in known.values():
        explanation = family.explain_unsupported(source)
        if explanation:
            return explanation
    hint = "" if source.config else " It has no config.json."
    return f"{source.folder} is not a checkpoint of a known family.{hint} The families are {', '.join(known)}."


def _user_family(name: str) -> Family:
    plugin: Any = load_plugin(name, "policy.family")
    if isinstance(plugin, type) and issubclass(plugin, Family):
        return plugin()
    return _LoaderFunction(plugin)


class _LoaderFunction(Family):
    """A user's `load(source)`. It has no keys of its own, but may read any other family's."""

    name = "a plug-in family"

    def __init__(self, function: Callable[[Source], Policy]) -> None:
        self._function = function

    def matches(self, source: Source) -> bool:
        return True

    def load(self, source: Source, options: Options) -> Policy:
        keys = source.options.model_dump(exclude_unset=True, exclude={"family"})
        validate(schema.Policy, keys, f"policy.* for {source.options.family}")
        return self._function(source)
