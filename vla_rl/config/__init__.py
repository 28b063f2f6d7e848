"""Typed recipes and how they are read."""
