"""Offline studies of a model's keys and values. Each has a `QUESTION` and `run(context) -> Finding`."""
