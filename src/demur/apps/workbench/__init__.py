"""The workbench: a site's cases, results and labels in SQLite, and the page on which they are read."""
