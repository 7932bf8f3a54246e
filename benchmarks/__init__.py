"""Benchmarks: each module lists its rows, and `python -m benchmarks` times them."""
