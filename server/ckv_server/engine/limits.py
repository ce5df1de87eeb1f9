"""What those who send the engine work must know of it. It imports no torch."""

MAX_STEP_EVENTS = 32
"""The most events that one update may add. More go through the encoder, so as not to hold up a batch."""
