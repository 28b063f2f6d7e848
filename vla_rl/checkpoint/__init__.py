"""Saving, resuming and merging."""
