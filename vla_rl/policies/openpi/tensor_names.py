"""Translating the names of tensors from transformers' pi0 to a checkpoint's files."""

import re
from collections.abc import Mapping

_VLM = "paligemma_with_expert.paligemma."
_EXPERT = "paligemma_with_expert.gemma_expert."
_LM_HEAD = f"{_VLM}lm_head.weight"
_EMBED_TOKENS = f"{_VLM}model.language_model.embed_tokens.weight"

# How a name begins in openpi, and how it began before transformers 4.52, which LeRobot 0.3 saved with.
_OLDER_PREFIXES = {
    f"{_VLM}model.language_model.": f"{_VLM}language_model.model.",
    f"{_VLM}model.": _VLM,
}

# Most writers tie these, and store either or both. LeRobot 0.5 stores both, and trains only the second.
EMBEDDING = (_LM_HEAD, _EMBED_TOKENS)
OLDER_EMBEDDING = (f"{_VLM}language_model.model.embed_tokens.weight", f"{_VLM}language_model.lm_head.weight")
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

    def __init__(self, stored: Mapping[str, object], prefers_lm_head: bool = False) -> None:
        """The keys of `stored` are the names of the checkpoint's tensors.

        With `prefers_lm_head`, that is the token embedding even where both are stored, as it was in vla-rl 0.1.0.
        """
        is_wrapped = any(name.startswith("model.paligemma") for name in stored)  # as LeRobot may save it
        self.prefix = "model." if is_wrapped else ""
        module_names = {name.rpartition(".")[0] for name in stored}
        self._stored_names = set(stored) | module_names
        self.has_both_embeddings = all(self.prefix + name in stored for name in EMBEDDING)
        self._prefers_lm_head = prefers_lm_head

    def __call__(self, name: str) -> str:
        """Return what the checkpoint calls a tensor or a module. If it has none, return openpi's usual name."""
        spellings = _spellings(_replace_prefix(name, _OPENPI_PREFIXES))
        stored = [spelling for spelling in spellings if self.prefix + spelling in self._stored_names]
        if _EMBED_TOKENS in stored and not self._prefers_lm_head:
            return self.prefix + _EMBED_TOKENS
        return self.prefix + (stored or spellings)[0]


def other_spellings(name: str) -> list[str]:
    """Return the ways in which a base may write a name that an adapter has, whichever of them the adapter uses."""
    if name in (_EMBED_TOKENS, OLDER_EMBEDDING[0]):
        return [_EMBED_TOKENS, _LM_HEAD, *OLDER_EMBEDDING]
    usual_name = name
    for prefix, older_prefix in _OLDER_PREFIXES.items():
        if usual_name.startswith(older_prefix) and not usual_name.startswith(f"{_VLM}model."):
            usual_name = prefix + usual_name.removeprefix(older_prefix)
    usual_name = re.sub(r"(?<=\.vision_tower\.)(?!vision_model\.)", "vision_model.", usual_name)
    return _spellings(usual_name)


def _replace_prefix(name: str, replacements: Mapping[str, str]) -> str:
    for prefix, replacement in replacements.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name


def _spellings(name: str) -> list[str]:
    """Return the ways in which checkpoints write one of openpi's names, with the usual one first."""
    if name == _EMBED_TOKENS:
        return [*EMBEDDING, *OLDER_EMBEDDING]
    return [
        name,
        name.replace(".vision_model.", "."),  # as transformers 5 names SigLIP's parts
        _replace_prefix(name, _OLDER_PREFIXES),
        # LeRobot's checkpoints may have pi0's name for the time MLP in pi0.5, or the reverse.
        re.sub("^time_mlp", "action_time_mlp", name),
        re.sub("^action_time_mlp", "time_mlp", name),
    ]
