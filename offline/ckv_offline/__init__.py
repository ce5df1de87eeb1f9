"""Event files, training, compression and evaluation. Internal."""
