"""The sections of a recipe. `vla_rl.config.schema` puts them together."""
