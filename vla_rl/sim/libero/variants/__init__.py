"""The robustness benchmarks LIBERO-Plus and LIBERO-PRO, read from the user's copies. Nothing in those is run."""
