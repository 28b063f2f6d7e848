"""An example of each of vla-rl's four seams. Workers import this package, so this file imports nothing."""
