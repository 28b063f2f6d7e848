"""A small language-conditioned policy that learns on a CPU."""
