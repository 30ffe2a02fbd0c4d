"""The training loop, its recipes, and its use for classifiers and heads."""
