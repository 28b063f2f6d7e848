"""Taking this machine's paths, and what looks like a secret, out of what is published."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import count
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.files import write_text
from vla_rl.model_files import hub

WITHHELD = "withheld"

# The folders of a path, which may follow a prefix, as in `gym:/folder/file.py:Env` or `--scene /folder/file.xml`.
_FOLDERS = re.compile(r"(?:^|(?<=[:=\s]))(?:file://)?(?:~[\w.-]*|\.\.?)?/(?![/\s])(?:[^:]*/)?(?=[^/:])")
_NO_FOLDER = re.compile(r"[^/]*(?:(?<!\S)/[^/]*)*")  # each slash begins a word, as in `Answer /yes or /no`
_BETWEEN_PATHS = re.compile(r",(?=[/~.]|gym:)")  # a folder's name may hold a comma too
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
_SECRET_KEY = re.compile(
    r"(?i)(api|access|private)_?key|secret|passw|credential|(^|\.|hf_|hub_|auth_|access_|api_)token$"
)
# In the user's own arguments, more names are suspect. A tokenizer's files have `bos_token` and the like.
_SECRET_ARGUMENT = re.compile(r"(?i)(api|auth|licen[cs]e|openai|anthropic|wandb)[_-]?key|authorization|token$")
# Keys whose values are words, or the names of an observation's entries. Those may look like paths, as ROS topics do.
_WORDS_KEY = re.compile(
    r"(^|\.)(instruction|prompt_suffix|chat_template|vocabulary|content|\w*topics?|\w*special_tokens"
    r"|(?!stats_)\w+_keys?)(\.|$)"
)
_VOCABULARIES = ("*tokenizer.json", "*vocab.json", "added_tokens.json")
_TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".md", ".txt", ".py", ".sh", ".jinja")


def without_folders(text: str) -> str:
    """Reduce each path in a text to its last name. One in the hub's cache becomes the name that it has on the hub."""
    if _NO_FOLDER.fullmatch(text):
        return text
    parts = _BETWEEN_PATHS.split(_LOGIN_IN_URL.sub("", text))
    return hub.name_of_snapshot(text) or ",".join(_FOLDERS.sub("", part) for part in parts)


class Scrubber:
    """Gives a path the same short name wherever it occurs, and two paths never one: statistics go by such names."""

    def __init__(self, cameras: Collection[str] = ()) -> None:
        self._short_names = {camera: camera for camera in cameras}

    def scrub(self, content: Any, key: str = "", is_argument: bool = False) -> Any:
        """Return a JSON value, which stands under `key`, without folders and secrets."""
        is_argument = is_argument or "arguments" in key.split(".")
        if is_argument and _SECRET_ARGUMENT.search(key):
            return WITHHELD
        if _SECRET_KEY.search(key) and (is_argument or isinstance(content, str)):
            return WITHHELD
        if _WORDS_KEY.search(key):
            return content
        if isinstance(content, dict):
            return {self._shorten(name): self.scrub(value, name, is_argument) for name, value in content.items()}
        if isinstance(content, list | tuple):
            return [self.scrub(item, key, is_argument) for item in content]
        return self._shorten(content) if isinstance(content, str) else content

    def scrub_json_files(self, folder: Path) -> None:
        for path in sorted(folder.rglob("*.json")):
            if any(map(path.match, _VOCABULARIES)):
                continue
            try:
                content = json.loads(path.read_bytes())
            except ValueError:  # nothing loads it, and `require_absent` still reads it as text
                continue
            scrubbed = self.scrub(content)
            if json.dumps(scrubbed) != json.dumps(content):
                write_text(path, json.dumps(scrubbed, indent=2) + "\n")

    def _shorten(self, text: str) -> str:
        if text in self._short_names:
            return self._short_names[text]
        short = without_folders(text)
        if short != text:
            taken = set(self._short_names.values())
            candidates = (short if number == 1 else f"{short}-{number}" for number in count(1))
            short = self._short_names[text] = next(name for name in candidates if name not in taken)
        return short


def require_absent(folder: Path, local_folders: Iterable[Path]) -> None:
    """Refuse text files that name one of these folders. Those with one name, such as /root, are too common."""
    needles = {str(local) for local in local_folders if len(local.parts) > 2}
    for path in folder.rglob("*"):
        if path.suffix in _TEXT_SUFFIXES and path.is_file():
            text = path.read_text(errors="replace")
            for needle in needles:
                if needle in text:
                    raise UserError(
                        f"The model's file {path.relative_to(folder)} names {needle}. Take that out of the checkpoint "
                        "or its base, or remove the file, and publish again."
                    )
