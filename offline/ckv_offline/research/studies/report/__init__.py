"""The findings as one self-contained page."""
