"""Load tests: the chaos run, locust scenarios and benchmarks."""
