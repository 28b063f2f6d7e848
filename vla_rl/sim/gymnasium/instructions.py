"""Finding the instruction among the texts of an environment's observations and `info`.

`entries` is always a flattened observation.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from vla_rl.errors import UserError, name_some, suggest
from vla_rl.sim.checks import MAX_INSTRUCTION_CHARACTERS, EnvWarning
from vla_rl.sim.gymnasium.outcomes import find_entry

INFO_NAMES = ("instruction", "language_instruction", "task_description", "prompt")  # in order of preference
_OBSERVATION_NAMES = (*INFO_NAMES, "task", "mission")  # in `info`, a task is mostly an id
_INFO_DEPTH = 3  # to which `info` is searched for texts to warn of
_ADVICE = "env.instruction_key names the instruction."


class Entry(NamedTuple):
    source: str  # "info" or "obs"
    key: str

    def __str__(self) -> str:
        return f"{self.source}['{self.key}']"

    def find(self, entries: Mapping[str, Any], info: Mapping[str, Any]) -> Any:
        return find_entry(info, self.key)[0] if self.source == "info" else entries.get(self.key)


@dataclass(frozen=True)
class InstructionSource:
    """What an environment's first reset shows of where its instruction is."""

    entry: Entry | None = None  # None: it has shown none
    is_named: bool = False  # by `env.instruction_key`
    passed_over: frozenset[Entry] = frozenset()  # which need no further warning

    @classmethod
    def from_example(
        cls, entries: Mapping[str, Any], info: Mapping[str, Any], named: str | None, tasks: Mapping[str, str]
    ) -> Self:
        """`tasks` has the instructions that the environment lists, by name."""
        if named is not None:
            return cls(_find_named(entries, info, named), is_named=True)

        task_ids = {name for name, instruction in tasks.items() if name != instruction}
        first_texts = {entry: _as_text(value) for entry, value in _candidates(entries, info).items()}
        ids = {entry for entry, text in first_texts.items() if text in task_ids}
        possible_ids = set()
        if task_ids:  # an entry whose name is not plainly an instruction's does not replace the listed ones
            unlisted = [entry for entry, text in first_texts.items() if text not in tasks.values()]
            possible_ids = {entry for entry in unlisted if _last_part(entry.key) not in INFO_NAMES}
        tracker = InstructionTracker(cls(passed_over=frozenset(ids | possible_ids)))
        tracker.read(entries, info)
        if tracker.entry is None:
            texts = [Entry("obs", key) for key, value in entries.items() if _as_text(value) is not None]
            texts += [] if tasks else [Entry("info", key) for key in _text_keys(info)]
            unread = [str(entry) for entry in texts if entry not in ids]
            if unread:
                warnings.warn(f"The policy does not read the texts {name_some(unread)}. {_ADVICE}", stacklevel=1)
        return cls(tracker.entry, passed_over=frozenset(tracker.passed_over))

    def may_read(self, key: str) -> bool:
        """Whether an observation's entry may hold the instruction."""
        return self.entry == Entry("obs", key) or _last_part(key) in _OBSERVATION_NAMES


class InstructionTracker:
    """Follows one episode. The first entry that gives an instruction stays the only one that is read."""

    def __init__(self, source: InstructionSource) -> None:
        self.entry = source.entry
        self.passed_over = set(source.passed_over)
        self._is_named = source.is_named
        self._latest: str | None = None

    def read(self, entries: Mapping[str, Any], info: Mapping[str, Any]) -> str | None:
        """Take in a reset or a step. Return the episode's latest instruction, if it has had one."""
        candidates = {} if self._is_named else _candidates(entries, info)
        if self.entry is None:
            texts = [entry for entry, value in candidates.items() if _as_text(value) is not None]
            self.entry = next((entry for entry in texts if entry not in self.passed_over), None)
        if self.entry is not None:
            self._latest = self._read_text(self.entry, self.entry.find(entries, info)) or self._latest

        for entry, value in candidates.items():
            text = _as_text(value)
            if text is None and _last_part(entry.key) in INFO_NAMES:
                self._warn_once(entry, f"{entry} is not text, so it is not read as an instruction.")
            elif text and text != self._latest and entry != self.entry:
                self._warn_once(entry, f"The instruction is {self.entry}, and {entry} is not read. {_ADVICE}")
        return self._latest

    def _read_text(self, entry: Entry, value: Any) -> str | None:
        text = _as_text(value)
        if text is None and value is not None:
            if self._is_named:
                raise UserError(f"The instruction, {entry}, is {value!r:.60}. It should be text.")
            self._warn_once(entry, f"{entry} is not text, so it is not read as an instruction.")
        if text and len(text) > MAX_INSTRUCTION_CHARACTERS:
            raise UserError(f"The instruction, {entry}, is longer than {MAX_INSTRUCTION_CHARACTERS:,} characters.")
        return text

    def _warn_once(self, entry: Entry, message: str) -> None:
        if entry not in self.passed_over:
            self.passed_over.add(entry)
            warnings.warn(message, EnvWarning, stacklevel=1)


def _candidates(entries: Mapping[str, Any], info: Mapping[str, Any]) -> dict[Entry, Any]:
    """Return the values that have an instruction's name, the preferred first."""
    values = {Entry("info", name): info.get(name) for name in INFO_NAMES}
    values |= {Entry("obs", key): value for key, value in entries.items() if _last_part(key) in _OBSERVATION_NAMES}
    ranked = sorted(values, key=lambda entry: _OBSERVATION_NAMES.index(_last_part(entry.key)))
    return {entry: values[entry] for entry in ranked if values[entry] is not None}


def _find_named(entries: Mapping[str, Any], info: Mapping[str, Any], key: str) -> Entry:
    """Where both have the key, prefer the one that has a text, and then the observation."""
    found = [Entry("obs", key)] if key in entries else []
    if key in info or find_entry(info, key)[0] is not None:
        found.append(Entry("info", key))
    if not found:
        choices = suggest(key, [*entries, *map(str, info), *_text_keys(info)])
        raise UserError(f"env.instruction_key: neither the observation nor `info` has '{key}'. {choices}")
    return next((entry for entry in found if _as_text(entry.find(entries, info)) is not None), found[0])


def _text_keys(info: Mapping[str, Any], depth: int = 1) -> list[str]:
    keys = []
    for key, value in info.items():
        if _as_text(value):
            keys.append(str(key))
        elif isinstance(value, Mapping) and depth < _INFO_DEPTH:
            keys += [f"{key}.{inner_key}" for inner_key in _text_keys(value, depth + 1)]
    return keys


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def _as_text(value: Any) -> str | None:
    """Return a text, which may be bytes or alone in a list or an array. Return None for any other value."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else None
