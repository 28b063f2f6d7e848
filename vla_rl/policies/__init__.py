"""Policy families, their action distributions, LoRA and the value head."""
