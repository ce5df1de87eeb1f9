"""Training, compressing and evaluating click models on labelled impressions."""
