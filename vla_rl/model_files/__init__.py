"""Checkpoint files: tensors, fingerprints and cards."""
