"""Analyses that several studies share, as typed records."""
