"""What `fit` returns, and its summaries."""
