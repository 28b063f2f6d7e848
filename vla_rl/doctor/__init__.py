"""`vla-rl doctor`: finds in a minute or two what a run would otherwise show only after hours."""
