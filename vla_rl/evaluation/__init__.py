"""Success rates, comparisons and videos."""
