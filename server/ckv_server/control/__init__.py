"""Changes made in the background: swaps, expiry, and following the store."""
