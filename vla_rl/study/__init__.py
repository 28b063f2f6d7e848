"""`vla-rl report`: many runs, grouped by the settings that differ, as tables and curves over their seeds."""
