"""Robots on other machines. Each runs `client.py`, which connects to the process that trains or evaluates."""
