"""The optimisation loop, its settings and checkpoints, and what a task must supply."""
