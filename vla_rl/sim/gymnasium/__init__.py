"""gymnasium in both directions: its environments as suites, and our suites as its environments."""
