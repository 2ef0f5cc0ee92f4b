"""A site's cases, results and labels, in SQLite."""
