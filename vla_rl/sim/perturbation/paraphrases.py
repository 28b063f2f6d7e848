"""A user's file of other wordings: for a task's name or its instruction, a list of sentences."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vla_rl.config.parsing import read_yaml
from vla_rl.errors import UserError, name_some
from vla_rl.sim.protocol import Task


@dataclass(frozen=True)
class Paraphrases:
    path: Path
    sentences: dict[str, tuple[str, ...]]  # by a task's name or its instruction

    def of(self, task: Task) -> tuple[str, ...]:
        keys = dict.fromkeys([task.name, task.instruction])
        return tuple(sentence for key in keys for sentence in self.sentences.get(key, ()))

    def warn_of_gaps(self, chosen: Sequence[Task], known: Sequence[Task]) -> None:
        """Name the chosen tasks that the file leaves out, and the keys that may have been meant for them."""
        left_out = [task.name for task in chosen if not self.of(task)]
        if not left_out:
            return
        unmatched = self.sentences.keys() - {key for task in known for key in (task.name, task.instruction)}
        hint = f" No task of this suite is called {name_some(map(repr, unmatched))}." if unmatched else ""
        warnings.warn(f"{self.path} has no paraphrase for {name_some(left_out)}.{hint}", stacklevel=1)


def read_paraphrases(path: Path) -> Paraphrases:
    sentences = {}
    for key, value in read_yaml(path).items():
        listed = value if isinstance(value, list) else [value]
        if not listed or not all(isinstance(sentence, str) and sentence.strip() for sentence in listed):
            raise UserError(
                f"{path}: '{key!s:.80}' should have a list of sentences. Put one that holds a colon in quotes."
            )
        sentences[_with_plain_spaces(str(key))] = tuple(map(_with_plain_spaces, listed))
    if not sentences:
        raise UserError(f"{path} lists no paraphrase. Write each task's name or instruction, then its list.")
    return Paraphrases(path, sentences)


def _with_plain_spaces(text: str) -> str:
    """A tokenizer would read line breaks and no-break spaces as other words."""
    return " ".join(text.split())
