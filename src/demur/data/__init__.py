"""Cohorts, image decoding, crops and splits."""
