"""What a trained model can tell apps and operators: explanations, onboarding questions and drift."""
