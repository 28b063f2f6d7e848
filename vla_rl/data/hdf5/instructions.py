"""The instructions that an HDF5 file states, for one episode or for all."""

import warnings
from typing import Any

import h5py
import numpy as np

from vla_rl.data.episodes import find_changes
from vla_rl.data.hdf5 import robomimic
from vla_rl.data.hdf5.arrays import EpisodeGroup, json_attribute, optional_json_attribute
from vla_rl.errors import UserError

_KEYS = ("language_instruction", "instruction", "task_description", "lang")


def of_episode(group: EpisodeGroup) -> dict[int, str]:
    """Return what an episode itself states, by the step from which each instruction holds."""
    by_step = optional_json_attribute(group.attributes, "instructions", group.name)  # as vla-rl writes them
    instructions = {int(step): str(text) for step, text in by_step.items() if str(step).isdecimal()}
    if 0 in instructions:
        if _in_attributes(group.attributes, group.name) not in (None, instructions[0]):
            warnings.warn("An episode has two instructions. That in its `instructions` is read.", stacklevel=1)
        return instructions

    for key in _KEYS:
        is_array = group.has(key) and key not in group.attributes
        pieces = _as_pieces(group.signal(key)) if is_array else None
        if not pieces or not any(pieces):
            continue
        has_final_row = len(pieces) == group.steps + 1 and any(map(_has_several_words, pieces))
        if len(pieces) == group.steps or has_final_row:
            return {0: pieces[0]} | find_changes(pieces[: group.steps])
        return {0: _join(pieces)} | instructions
    first = robomimic.episode_instruction(group) or _in_attributes(group.attributes, group.name)
    return {0: first} | instructions if first else instructions


def of_file(attributes: h5py.AttributeManager, owner: object) -> str | None:
    """LIBERO keeps it in `problem_info`, and other writers in an attribute of its own."""
    stored = json_attribute(attributes, "problem_info", owner).get("language_instruction")
    if stored is None:
        return _in_attributes(attributes, owner)
    pieces = _as_pieces(stored)
    if pieces is None:
        raise UserError(f"The language_instruction in the problem_info of {owner} is not text. Set demos.instruction.")
    return _join(pieces).strip('"')


def _in_attributes(attributes: h5py.AttributeManager, owner: object) -> str | None:
    for key in _KEYS:
        if key not in attributes:
            continue
        pieces = _as_pieces(attributes[key])
        if pieces is None:
            warnings.warn(f"The attribute {key} of {owner} is not text, and is not read.", stacklevel=1)
        elif any(pieces):
            return _join(pieces)
    return None


def _as_pieces(stored: Any) -> list[str] | None:
    """Return a text, or a list or array of texts, as a list. Anything else gives None."""
    values = np.asarray(stored, object).ravel().tolist()
    pieces = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
    return pieces if all(isinstance(piece, str) for piece in pieces) else None


def _join(pieces: list[str]) -> str:
    """Return one instruction, from its letters or words, from parts with their own spaces, or from its paraphrases."""
    if len(set(pieces)) == 1:
        return pieces[0]
    are_letters = all(len(piece) <= 1 for piece in pieces)
    have_spaces = any(piece != piece.strip() for piece in pieces)
    is_sentence = [_has_several_words(piece) for piece in pieces]
    are_paraphrases = all(is_sentence) if have_spaces else any(is_sentence)
    if are_paraphrases:
        warnings.warn(
            "An instruction is stored as several sentences. Only the first is read; demos.instruction sets another.",
            stacklevel=1,
        )
        return next(filter(None, pieces))
    return "".join(pieces) if are_letters or have_spaces else " ".join(pieces)


def _has_several_words(text: str) -> bool:
    return len(text.split()) > 1
