"""Keys that belong to an extension, and not to the core. An extension is a policy family, a simulator or an algorithm.

Users write them flat, as in `policy.flow_steps`. When a recipe is read, the extension may still be unknown, so such a
key only has to suit some extension. Once that is known, its own `Options` model validates the key.
"""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from pydantic import (
    ConfigDict,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo

from vla_rl.config.extensions import ExtensionPoint
from vla_rl.config.parsing import Section, validate

if TYPE_CHECKING:
    from vla_rl.config.schema import Config


FOR_RECORDS = "for records"  # the context in which options are dumped for a card or for results


class Trait(Enum):
    """Marks an option, as in `Annotated[str, Trait.LOCAL]`."""

    LOCAL = auto()  # it describes this machine, so checkpoints do not record it
    MAY_CHANGE = auto()  # it does not affect what is learned, so it may change when a run resumes
    SELECTS = auto()  # it chooses among a suite's tasks, and changes no episode
    KEPT = auto()  # a run that resumes takes it from its last save, whose card may have gained it in an upgrade


class Options(Section):
    """The keys of one extension. A built-in one keeps them in its `options.py`, which must not import torch."""


class BareModelOptions(Options):
    """The keys of a family that can start from a bare model. `train` then imitates the expert first."""

    family_name: ClassVar[str] = ""


class AlgorithmOptions(Options):
    """An algorithm's own `algo.*` keys, and its rules for the rest of a recipe."""

    names: ClassVar[tuple[str, ...]] = ()  # the values of `algo.name` that choose a built-in algorithm

    @classmethod
    def accepts(cls, name: str) -> bool:
        return name in cls.names

    @classmethod
    def uses_groups(cls, name: str) -> bool:
        """Whether `algo.group_size` episodes share each start."""
        return False

    @classmethod
    def check(cls, config: "Config") -> None:
        """Raise `ValueError` for a recipe that this algorithm cannot run."""


OptionsT = TypeVar("OptionsT", bound=Options)


class OpenSection(Section):
    """A section that also holds its extensions' keys. The built-in ones' keys are always there, with their defaults."""

    model_config = ConfigDict(extra="allow")
    extension_point: ClassVar[ExtensionPoint]

    def parse_options(self, model: type[OptionsT], source: str) -> OptionsT:
        """Validate, by an extension's model, those of its keys that were set."""
        given = {key: getattr(self, key) for key in self.model_fields_set if key in model.model_fields}
        return validate(model, given, source)

    def unused_keys(self, model: type[Options]) -> list[str]:
        """Return the keys that differ from their defaults, and that would have no effect on this extension."""
        return [key for key in self.changed_keys() if key not in model.model_fields]

    def changed_keys(self) -> list[str]:
        """Return the extensions' keys that were given a value, unless that is a built-in default."""
        defaults = self.built_in_defaults()
        return [key for key, value in self._extension_values().items() if value != defaults.get(key)]

    def names_user_code(self) -> bool:
        """Whether the extension is a user's file. Its keys are unknown until it is imported."""
        return False

    @classmethod
    def built_in_fields(cls) -> dict[str, FieldInfo]:
        fields: dict[str, FieldInfo] = {}
        for model in cls.extension_point.built_in("options", Options):
            for key, field in model.model_fields.items():
                fields.setdefault(key, field)
        return fields

    @classmethod
    def built_in_defaults(cls) -> dict[str, Any]:
        optional = {key: field for key, field in cls.built_in_fields().items() if not field.is_required()}
        return {key: field.get_default(call_default_factory=True) for key, field in optional.items()}

    @classmethod
    def known_keys(cls) -> list[str]:
        extension_keys = [key for model in cls._option_models() for key in model.model_fields]
        return list(dict.fromkeys([*cls.model_fields, *extension_keys]))

    @classmethod
    def known_fields(cls) -> dict[str, FieldInfo]:
        return cls.built_in_fields() | cls.model_fields

    @classmethod
    def keys_with(cls, trait: Trait) -> set[str]:
        fields = [item for model in cls._option_models() for item in model.model_fields.items()]
        return {key for key, field in fields if trait in field.metadata}

    @classmethod
    def _option_models(cls) -> Iterator[type[Options]]:
        """Yield the built-in models first, so that other packages are imported only when they are needed."""
        yield from cls.extension_point.built_in("options", Options)
        for extension in cls.extension_point.installed().values():
            yield extension.options

    def _extension_values(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    @model_validator(mode="after")
    def _parse_extension_keys(self) -> Self:
        values = self._extension_values()
        parsed = {key: self._parse_key(key, value) for key, value in values.items() if key in self.model_fields_set}
        values.clear()  # so that the keys have one order, whichever were given
        values.update(self.built_in_defaults() | parsed)
        return self

    def _parse_key(self, key: str, value: Any) -> Any:
        """Return the value as the first extension that accepts it reads it."""
        errors = []
        for model in self._option_models():
            if key in model.model_fields:
                try:
                    return getattr(_single_key_model(model, key).model_validate({key: value}), key)
                except ValidationError as error:
                    errors.append(error)
        if self.names_user_code():
            return value
        if errors:
            raise errors[0]
        raise ValidationError.from_exception_data("key", [{"type": "extra_forbidden", "loc": (key,), "input": value}])

    @model_serializer(mode="wrap")
    def _dump(self, handler: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
        """Honour `exclude_unset`. pydantic itself takes every extra key as set."""
        content = handler(self)
        if info.exclude_unset:
            return {key: value for key, value in content.items() if key in self.model_fields_set}
        return content


@cache
def _single_key_model(model: type[Options], key: str) -> type[Section]:
    field = model.model_fields[key]
    definitions: dict[str, Any] = {key: (field.annotation, field)}
    return create_model(model.__name__, __base__=Section, **definitions)
