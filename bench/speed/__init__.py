"""The timed benchmarks: `pytest bench/ --benchmark-only`."""
