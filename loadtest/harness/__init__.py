"""Real fleets on loopback, for the tests, the chaos run and the benchmarks."""
