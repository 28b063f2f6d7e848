"""The arithmetic of an iteration of the full-size recipes, against release 0.1.0. It is counted, and needs no GPU."""
