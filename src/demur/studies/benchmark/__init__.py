"""`demur benchmark`."""
