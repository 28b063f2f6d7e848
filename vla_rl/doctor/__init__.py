"""Finding in a minute or two what a run would otherwise show after hours."""
