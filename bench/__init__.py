"""Speed and accuracy benchmarks. See docs/benchmarks.md."""
