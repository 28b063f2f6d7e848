"""Reading, writing and recording datasets."""
