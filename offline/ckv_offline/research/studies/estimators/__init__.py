"""Estimators that more than one study uses. They know nothing of models."""
