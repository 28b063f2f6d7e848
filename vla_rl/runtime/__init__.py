"""Ranks, devices and profiling."""
