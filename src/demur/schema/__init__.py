"""Recipes, benchmark suites and the model folder's format."""
