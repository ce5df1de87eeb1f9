"""Benchmarks. Each times ours beside its baselines in one run, and reports ratios."""
