"""Benchmarks and long experiments. Run `python -m benchmarks.NAME` in the repository root."""
