"""`demur train`."""
