"""`demur audit`."""
