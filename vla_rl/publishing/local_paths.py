"""Taking this machine's paths out of what is published. A file is then known by its name alone."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.files import write_text
from vla_rl.model_files import hub

# The folders of a path, which may be one of several, and may follow a prefix as in `gym:/folder/file.py:Env`.
_FOLDERS = re.compile(r"(?:^|(?<=[:,=]))(?:~[\w.-]*|\.\.?)?/(?!/)(?:[^:\n]*?/)?(?=[^/:,\n]+/?(?:$|[:,]))")
_VOCABULARIES = ("*tokenizer.json", "*vocab.json", "added_tokens.json")  # their tokens may look like paths
_TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".md", ".txt", ".py", ".jinja")
_WORDS = ("instruction", "prompt_suffix", "chat_template", "vocabulary", "content")  # keys whose values are no paths


def without_folders(text: str) -> str:
    """Reduce each path in a text to its last name. One in the hub's cache becomes the name that it has on the hub."""
    return hub.name_of_snapshot(text) or _FOLDERS.sub("", text)


def scrub(content: Any) -> Any:
    """Apply `without_folders` to every text in a JSON value. Keys count too: statistics go by their suite's name."""
    if isinstance(content, dict):
        return {without_folders(key): value if key in _WORDS else scrub(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [scrub(item) for item in content]
    return without_folders(content) if isinstance(content, str) else content


def scrub_json_files(folder: Path) -> None:
    for path in folder.rglob("*.json"):
        if any(map(path.match, _VOCABULARIES)):
            continue
        try:
            content = json.loads(path.read_bytes())
        except ValueError:  # nothing loads it, and `require_absent` still reads it as text
            continue
        scrubbed = scrub(content)
        if json.dumps(scrubbed) != json.dumps(content):
            write_text(path, json.dumps(scrubbed, indent=2) + "\n")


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
