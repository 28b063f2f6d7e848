"""What LeRobot's checkpoints call the network's tensors."""

from collections.abc import Collection

PREFIX = "model."
VLM = "vlm_with_expert.vlm."  # then come transformers' names
VLM_MODULES = ("vision_model.", "connector.", "text_model.")
HEAD_MODULES = ("network.lm_expert.", "network.state_proj", "network.action_")  # by the policy's names
_EXPERT = "vlm_with_expert."
_COMPILED_PREFIX = "model._orig_mod."  # of a model that was saved after `torch.compile`
# The velocity does not depend on these parts of the last text layer.
_UNREAD_IN_LAST_LAYER = ("self_attn.q_proj.", "self_attn.o_proj.", "post_attention_layernorm.", "mlp.")


def find_prefix(stored: Collection[str]) -> str:
    return _COMPILED_PREFIX if any(name.startswith(_COMPILED_PREFIX) for name in stored) else PREFIX


def stored_name(name: str, prefix: str) -> str:
    """Translate the name of a tensor or a module of `SmolVlaNetwork`."""
    if name.startswith(VLM_MODULES):
        return f"{prefix}{VLM}model.{name}"
    if name.startswith("lm_expert."):
        return f"{prefix}{_EXPERT}{name}"
    return prefix + name


def unread_prefixes(depth: int, prefix: str) -> list[str]:
    """Return how the names begin of the tensors that a checkpoint holds, and that the network has no use for."""
    last_layer = [f"text_model.layers.{depth - 1}.{part}" for part in _UNREAD_IN_LAST_LAYER]
    return [f"{prefix}{VLM}lm_head.", *(stored_name(name, prefix) for name in ("text_model.norm.", *last_layer))]
