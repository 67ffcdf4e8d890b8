"""Benchmarks against peers. Run `python -m benchmarks --help`; docs/benchmarks.md has results."""
