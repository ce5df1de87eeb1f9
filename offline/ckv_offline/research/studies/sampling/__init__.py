"""What the studies share: sampled users, their activations, and pools fitted to them."""
