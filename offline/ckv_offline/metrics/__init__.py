"""Quality measures, and intervals for them."""
