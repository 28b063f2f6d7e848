"""Meta-World: 50 tasks for a Sawyer arm."""
