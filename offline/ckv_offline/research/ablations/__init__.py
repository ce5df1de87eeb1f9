"""`ckv methods`: each method against its control."""
