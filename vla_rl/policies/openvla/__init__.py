"""OpenVLA's network and checkpoints, on stock transformers and timm."""
