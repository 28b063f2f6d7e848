"""What a checkpoint's usual clients send and expect, where that differs from the server's own keys."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ClientConventions:
    """The defaults add nothing to the keys that every policy is served with."""

    camera_names: dict[str, str] = field(default_factory=dict)  # what the clients call each of the policy's cameras
    # All the names that they may use in a request's `images`. Any other is then refused, since a misspelt optional
    # camera would pass for an absent one.
    known_cameras: tuple[str, ...] | None = None
    state_parts: dict[str, int] = field(default_factory=dict)  # the size of each key that is joined into the state
    default_prompt: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # added to the server's first message
