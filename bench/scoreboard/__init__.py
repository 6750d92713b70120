"""p2psync beside its rivals, on real state and on every kind of link. See docs/benchmarks.md."""
