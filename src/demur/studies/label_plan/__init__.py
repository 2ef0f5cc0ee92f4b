"""`demur plan`, and `demur adapt --plan`."""
