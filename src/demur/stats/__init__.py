"""Calibration, uncertainty, policies and metrics, on plain arrays."""
