"""`vla-rl sft`: supervised fine-tuning of a new compact policy from scratch, or of adapters on any checkpoint."""
