"""A stored model, and the one path from a file to a tier."""
