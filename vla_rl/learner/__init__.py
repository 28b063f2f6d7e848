"""Algorithms and supervised training, with their optimizer, micro-batches and sharding."""
