"""The event log, which is the truth that every cache derives from. Internal."""
