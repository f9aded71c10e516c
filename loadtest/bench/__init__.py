"""Benchmarks. Each compares things side by side in one run, so the machine must be otherwise idle."""
