"""Placing ranks on Ray."""
