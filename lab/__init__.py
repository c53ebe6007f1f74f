"""Real servers and built hosts, for the demo, the tests and the benchmarks."""
