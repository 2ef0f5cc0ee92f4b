"""`demur evaluate`."""
