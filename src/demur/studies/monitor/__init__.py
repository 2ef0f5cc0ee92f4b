"""`demur monitor`."""
