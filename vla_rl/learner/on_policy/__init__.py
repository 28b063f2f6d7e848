"""On-policy policy gradients: PPO, GRPO and their relatives, with PRIME's process reward."""
