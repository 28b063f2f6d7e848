"""The console, the trackers and the HTML pages."""
