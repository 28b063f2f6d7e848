"""`vla-rl sweep`: a run for every combination of some settings."""
