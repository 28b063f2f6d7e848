"""Keys that belong to a policy family, a simulator or an algorithm, and not to the core.

Users write them flat, as in `policy.flow_steps`. When a recipe is read, the owner may still be unknown, so such a key
only has to suit some owner. Once the owner is known, its own `Options` model validates it.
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


class Trait(Enum):
    """Marks an option, as in `Annotated[str, Trait.LOCAL]`."""

    LOCAL = auto()  # it describes this machine, so checkpoints do not record it
    MAY_CHANGE = auto()  # it does not affect what is learned, so it may change when a run resumes


class Options(Section):
    """The keys that one owner accepts. A built-in owner keeps them in its `options.py`, which must not import torch."""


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
    """A section that also holds its owners' keys. Those of built-in owners are always there, with their defaults."""

    model_config = ConfigDict(extra="allow")
    extension_point: ClassVar[ExtensionPoint]

    def parse_options(self, model: type[OptionsT], source: str) -> OptionsT:
        """Validate, by an owner's model, those of its keys that were set."""
        given = {key: getattr(self, key) for key in self.model_fields_set if key in model.model_fields}
        return validate(model, given, source)

    def foreign_keys(self, model: type[Options]) -> list[str]:
        """Return the keys that differ from their defaults, and that would have no effect on this owner."""
        defaults = self.built_in_defaults()
        changed = [key for key, value in self._owned().items() if value != defaults.get(key)]
        return [key for key in changed if key not in model.model_fields]

    def names_user_code(self) -> bool:
        """Whether the owner is a user's file. Its keys are unknown until it is imported."""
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
        return {key: field.default for key, field in cls.built_in_fields().items()}

    @classmethod
    def known_keys(cls) -> list[str]:
        owned = [key for model in cls._option_models() for key in model.model_fields]
        return list(dict.fromkeys([*cls.model_fields, *owned]))

    @classmethod
    def keys_with(cls, trait: Trait) -> set[str]:
        fields = [item for model in cls._option_models() for item in model.model_fields.items()]
        return {key for key, field in fields if trait in field.metadata}

    @classmethod
    def _option_models(cls) -> Iterator[type[Options]]:
        """Yield the built-in owners' models first, so that other packages are imported only when they are needed."""
        yield from cls.extension_point.built_in("options", Options)
        for owner in cls.extension_point.installed().values():
            yield owner.options

    def _owned(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    @model_validator(mode="after")
    def _parse_owned_keys(self) -> Self:
        owned = self._owned()
        parsed = {key: self._parse_key(key, value) for key, value in owned.items() if key in self.model_fields_set}
        owned.clear()  # so that the keys have one order, whichever were given
        owned.update(self.built_in_defaults() | parsed)
        return self

    def _parse_key(self, key: str, value: Any) -> Any:
        """Return the value as the first owner that accepts it reads it."""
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
