"""Ordering the work: admission, batches, and each request's state."""
