"""Perturbations that are drawn for each episode: `env.perturb.*`."""
