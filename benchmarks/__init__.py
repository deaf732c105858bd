"""Speed measurements. `python -m benchmarks.serving` runs them."""
