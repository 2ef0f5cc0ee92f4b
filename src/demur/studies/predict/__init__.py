"""`demur predict`."""
