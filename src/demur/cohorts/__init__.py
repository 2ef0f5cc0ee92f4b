"""Layouts, tables, each case's identity, and splits."""
