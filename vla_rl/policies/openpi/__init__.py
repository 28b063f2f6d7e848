"""pi0 and pi0.5, on the networks that transformers ships."""
