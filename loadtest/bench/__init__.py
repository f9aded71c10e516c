"""Benchmarks. Each compares its subjects in one run, on a machine that must be otherwise idle."""
