"""`make gpu-check`: the `gpu` tests and an iteration of each single-GPU recipe. See docs/gpu_check.md."""
