"""LIBERO's suites, through hf-libero."""
