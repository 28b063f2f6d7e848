"""Pools, which run many episodes at once."""
