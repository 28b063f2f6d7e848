"""Supervised training: imitation, and reward models."""
