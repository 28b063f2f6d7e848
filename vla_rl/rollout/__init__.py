"""Running episodes with a policy, and storing them."""
