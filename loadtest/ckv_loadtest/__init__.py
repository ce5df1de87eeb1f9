"""The open-loop load generator and the benchmarks. Internal."""
