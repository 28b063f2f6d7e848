"""Success rates, videos and reports."""
