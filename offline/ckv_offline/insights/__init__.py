"""Using a bundle offline: everyone's top k, explanations and onboarding questions."""
