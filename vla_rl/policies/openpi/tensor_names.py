"""Translating the names of tensors from transformers' pi0 to a checkpoint's files."""

import re
from collections.abc import Mapping

_VLM = "paligemma_with_expert.paligemma."
_EXPERT = "paligemma_with_expert.gemma_expert."
_LM_HEAD = f"{_VLM}lm_head.weight"
_EMBED_TOKENS = f"{_VLM}model.language_model.embed_tokens.weight"

EMBEDDING = (_LM_HEAD, _EMBED_TOKENS)  # these are tied, so a checkpoint may store either or both
UNUSED = (f"{_EXPERT}lm_head.", f"{_EXPERT}model.embed_tokens.")  # the action expert has no use for a vocabulary

# How a name begins in transformers, and how it begins in openpi. The first match counts.
_OPENPI_PREFIXES = {
    "model.vlm.vision_tower.": f"{_VLM}model.vision_tower.vision_model.",
    "model.vlm.": f"{_VLM}model.",
    "model.dit.": f"{_EXPERT}model.",
    "embed_action_time.": "",
}


class TensorNames:
    """Translates transformers' names to those of one checkpoint, whose layout may vary in several small ways."""

    def __init__(self, stored: Mapping[str, object]) -> None:
        """The keys of `stored` are the names of the checkpoint's tensors."""
        is_wrapped = any(name.startswith("model.paligemma") for name in stored)  # as LeRobot may save it
        self.prefix = "model." if is_wrapped else ""
        module_names = {name.rpartition(".")[0] for name in stored}
        self._stored_names = set(stored) | module_names

    def __call__(self, name: str) -> str:
        """Return what the checkpoint calls a tensor or a module. If it has none, return openpi's usual name."""
        candidates = [self.prefix + spelling for spelling in _spellings(_to_openpi(name))]
        for candidate in candidates:
            if candidate in self._stored_names:
                return candidate
        return candidates[0]


def _to_openpi(name: str) -> str:
    for prefix, openpi_prefix in _OPENPI_PREFIXES.items():
        if name.startswith(prefix):
            return openpi_prefix + name.removeprefix(prefix)
    return name


def _spellings(name: str) -> list[str]:
    """Return the ways in which checkpoints write one of openpi's names, with the usual one first."""
    if name == _EMBED_TOKENS:
        return list(EMBEDDING)
    return [
        name,
        name.replace(".vision_model.", "."),  # as transformers 5 names SigLIP's parts
        # LeRobot's checkpoints may have pi0's name for the time MLP in pi0.5, or the reverse.
        re.sub("^time_mlp", "action_time_mlp", name),
        re.sub("^action_time_mlp", "time_mlp", name),
    ]
