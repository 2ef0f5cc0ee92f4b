"""`demur adapt`."""
