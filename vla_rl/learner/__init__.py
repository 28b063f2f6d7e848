"""The update step, the optimizer and sharding."""
