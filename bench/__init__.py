"""The project's speed and memory targets, each measured beside its baseline. See docs/benchmarks.md."""
