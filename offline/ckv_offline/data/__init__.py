"""Logs as arrays, and their splits."""
