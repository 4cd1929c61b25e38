"""Loops around training: hyperparameter search, and populations."""
