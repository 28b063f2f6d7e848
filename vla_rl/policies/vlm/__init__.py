"""Any vision-language model (VLM) or language model of transformers, with a new action head."""
