"""Benchmarks, each measured beside its baseline in the same run. `scripts/bench` runs them."""
