"""Generates the parts of the manual that repeat the code or the measurements. It is not installed."""
