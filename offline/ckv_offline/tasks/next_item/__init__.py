"""Training, compressing and evaluating models that predict a user's next item."""
