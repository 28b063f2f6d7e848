"""LoRA layers, and adapter folders in peft's format."""
