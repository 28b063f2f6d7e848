"""Simulators and the worker pool. Nothing here imports torch."""
