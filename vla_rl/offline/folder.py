"""The files of the output folder."""

VALUE_WEIGHTS_FILE = "value_function.safetensors"  # its adapters and its head
VALUES_FILE = "values.safetensors"  # at every observed step, the episodes laid end to end
LOSSES_FILE = "losses.json"
CHECKPOINTS = "checkpoints"  # of the stage that is under way
