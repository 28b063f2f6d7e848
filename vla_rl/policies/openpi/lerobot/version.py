"""Which release of LeRobot trained a checkpoint. Its files do not record that, and releases differ in the inputs.

Before 0.4, images are padded at the top and on the left, and prompts are not cut. 0.4 centres the images between bars
at -3, where black is -1, and pads pi0.5's state with zeros before it writes it into the prompt. From 0.5 on, the bars
are black and the state is not padded.
"""

from typing import Literal

from vla_rl.policies.openpi.tensor_names import TensorNames
from vla_rl.policies.source import Source

Version = Literal["0.3", "0.4", "0.5"]  # the first stands for all earlier releases too, and the last for all later ones

_KEYS_BEFORE_0_4 = ("num_steps", "proj_width", "resize_imgs_with_padding")
_KEY_FROM_0_5_1 = "use_relative_actions"
_KEY_OF_EVERY_RELEASE = "max_state_dim"


def parse_version(text: str) -> Version:
    """Read a value of `policy.lerobot_version`. vla-rl 0.1.0 gave every checkpoint the inputs of LeRobot 0.5."""
    if text == "legacy":
        return "0.5"
    major, minor = map(int, text.split(".")[:2])
    if (major, minor) <= (0, 3):
        return "0.3"
    return "0.4" if (major, minor) == (0, 4) else "0.5"


def evident_version(source: Source) -> Version | None:
    """Return the version if the keys of config.json give it away."""
    if _KEY_FROM_0_5_1 in source.config:
        return "0.5"
    if any(key in source.config for key in _KEYS_BEFORE_0_4):
        return "0.3"
    return None


def likely_version(source: Source) -> Version:
    """0.4 and 0.5.0 write the same keys, but 0.5.0 stores the token embedding twice.

    A config that LeRobot did not write gets today's conventions.
    """
    is_untied = TensorNames(source.weights.specs).has_both_embeddings
    return "0.4" if _KEY_OF_EVERY_RELEASE in source.config and not is_untied else "0.5"
