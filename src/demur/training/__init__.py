"""Folds, member jobs, resume and clusters."""
