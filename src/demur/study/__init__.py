"""Folds, member jobs, the cache, resume and clusters."""
